"""The parts of the HTTP face that need no server."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.errors import RequestError
from impasto.server.bodies.json_body import MAX_ITEMS, parse_json
from impasto.server.events import error_event
from impasto.server.picture_urls import PICTURES_PATH, PictureUrls
from tests.support.selection import slow
from tests.support.server import impasto

TEXTS = st.builds(str.__mul__, st.text(st.sampled_from('a"\\/\n猫🐈u'), max_size=5), st.sampled_from([1, 700]))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=4),
    max_leaves=12,
)


@given(VALUES, st.booleans())
def test_json_within_the_limits_is_the_standard_librarys(value, escaped):
    assert parse_json(json.dumps(value, ensure_ascii=escaped), 100) == value


@pytest.mark.parametrize("text", ["", '"a', '"a\\', '"\\u12"', '"\\x"', '"\n"', '{"a" 1}', "[1,]", '"a" "b"'])
def test_what_is_not_json_is_refused(text):
    with pytest.raises(ValueError):
        parse_json(text, 8)


def test_long_strings_and_padding_are_not_bounded():
    picture = "A/" * 2**20
    assert parse_json(json.dumps([[picture]]).replace("/", "\\/"), 2) == [[picture]]
    assert parse_json(" " * 2**21 + "[1]", 2) == [1]


def test_a_list_may_have_the_most_items():
    assert len(parse_json(json.dumps([0] * MAX_ITEMS), 2)) == MAX_ITEMS


BEYOND_A_LIMIT = {
    "deep": ("[[[]]]", "nested"),
    "deeper than Python's stack": ("[" * 10**5, "nested"),
    "many numbers": (json.dumps([0] * (MAX_ITEMS + 1)), "commas"),
    "many objects": (json.dumps([{"a": 0}] * (MAX_ITEMS // 2 + 1)), "commas"),
    "long key": (json.dumps({"k" * 2000: 0}), "key of more than"),
    "long integer": ("9" * 2000, "number of more than"),
    "long fraction": ("0." + "9" * 2000, "number of more than"),
}


@pytest.mark.parametrize(("text", "cause"), BEYOND_A_LIMIT.values(), ids=BEYOND_A_LIMIT)
def test_json_beyond_a_limit_is_refused_in_few_words(text, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        parse_json(text, 2)
    assert len(str(refusal.value)) < 200


def test_the_oldest_pictures_make_room_and_the_rest_expire():
    async def scenario():
        urls = PictureUrls(lifetime=0.01, most_bytes=10)
        paths = urls.keep([b"1111", b"2222"], "png") + urls.keep([b"3333"], "png")
        names = [path.removeprefix(PICTURES_PATH) for path in paths]
        assert list(map(urls.get, names)) == [None, b"2222", b"3333"]
        await asyncio.sleep(0.05)
        assert list(map(urls.get, names)) == [None] * 3

    asyncio.run(scenario())


def test_a_streams_error_tells_nothing_of_an_unexpected_cause():
    assert b"secret" not in (sent := error_event(KeyError("secret")))
    assert json.loads(sent.partition(b"data: ")[2])["error"]["code"] == 500


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-steps=1", "--enforce-eager"], "lower the default with --default-sampling-params"),
        slow(["--max-steps=0"], "max_steps"),
        slow(["--ssl-keyfile", __file__], "ssl_keyfile needs ssl_certfile"),
        slow(["--ssl-certfile", __file__], "must be PEM"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(flags, message):
    result = impasto("serve", "--port=0", *flags, timeout=200)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)
