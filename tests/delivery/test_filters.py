"""What a filter sees and may do, and that a faulty one lets nothing through."""

import io
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

from impasto.delivery import Delivery, Origin
from impasto.errors import ConfigError, FilterError
from impasto.filters import Clip, File, Picture, Prompt, RefusedError, Sound
from impasto.media.images import encode_image
from impasto.media.videos import encode_video
from impasto.request import Output, Request
from impasto.server.errors import response_for
from tests.delivery import samples
from tests.delivery.samples import CLIP, CONTEXT, FORMATS, PIXELS, delivery_with, file_of, record

ORIGIN = Origin(CONTEXT)
CALLS = {
    Prompt: lambda delivery: delivery.screen(Request("a ring"), CONTEXT),
    Picture: lambda delivery: delivery.still(PIXELS, ORIGIN),
    Clip: lambda delivery: delivery.clip(CLIP, ORIGIN),
    File: lambda delivery: delivery.still(PIXELS, ORIGIN),
}


def only(kind, change):
    return delivery_with(lambda item: change(item) if isinstance(item, kind) else None)


@pytest.mark.parametrize(("kind", "quality"), FORMATS)
def test_a_plain_delivery_gives_the_encoders_bytes(kind, quality):
    expected = encode_video(CLIP.data, CLIP.fps, CLIP.sound) if kind == "mp4" else encode_image(PIXELS, kind, quality)
    assert file_of(kind, quality) == file_of(kind, quality, delivery=delivery_with(samples.passes)) == expected


def test_every_prompt_and_input_is_seen_and_may_be_changed():
    seen = []

    def shout(item):
        seen.append(item)
        return replace(item, texts={name: text.upper() for name, text in item.texts.items() if name != "prompt_3"})

    switches = {"use_system_prompt": "custom", "enable_prompt_rewrite": "true", "width": "64"}
    texts = {"negative_prompt": "b", "prompt_2": "c", "prompt_3": "d", "system_prompt": "e"}
    picture, control = Image.new("RGB", (4, 4)), Image.new("RGB", (8, 8))
    request = Request("a", switches | texts, pictures=[picture], control=control)
    screened = delivery_with(shout).screen(request, CONTEXT)
    assert screened.prompt == "A"
    assert screened.settings == switches | {"negative_prompt": "B", "prompt_2": "C", "system_prompt": "E"}
    assert (seen[0].context, seen[0].pictures) == (CONTEXT, (picture, control))
    assert delivery_with(shout).revised_prompt(Output(PIXELS, 1, revised_prompt="mine"), ORIGIN) == "MINE"


def test_filters_run_in_order_on_the_pixels_and_then_on_the_finished_file():
    seen = []
    halve = only(Picture, lambda item: replace(item, pixels=item.pixels // 2)).hooks[0].call
    delivery = delivery_with(halve, seen.append)
    data = file_of("png", made=record(), delivery=delivery)
    assert np.array_equal(seen[0].pixels, PIXELS // 2)
    assert np.array_equal(Image.open(io.BytesIO(data)), PIXELS // 2)
    assert (seen[1].data, seen[1].media_type) == (data, "image/png")
    assert b"a ring" in data

    preview = delivery.still(PIXELS, Origin(CONTEXT, record()), 7, "jpeg", is_preview=True)
    assert [item.is_preview for item in seen] == [False, False, True, True]
    assert b"a ring" not in preview


def test_a_clip_may_lose_its_frames_and_its_sound():
    data = CALLS[Clip](only(Clip, lambda item: replace(item, frames=np.zeros_like(item.frames), sound=None)))
    with av.open(io.BytesIO(data)) as container:
        assert not container.streams.audio
        assert [frame.to_ndarray(format="rgb24").max() for frame in container.decode(video=0)] == [0, 0, 0]


@pytest.mark.parametrize("kind", CALLS)
def test_a_refusal_reaches_the_client_as_plain_text(kind):
    def refuse(item):
        raise RefusedError("no\n\x1b[2Jrings", param="prompt")

    with pytest.raises(RefusedError, match=r"^no \\x1b\[2Jrings$") as caught:
        CALLS[kind](only(kind, refuse))
    response = response_for(caught.value)
    assert response.status_code == 400
    assert b'"param":"prompt","code":"moderation_blocked"' in response.body


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("fault", [ValueError, SystemExit, GeneratorExit, ConfigError])
def test_a_fault_is_logged_and_not_shown(kind, fault, caplog):
    def fail(item):
        raise fault("the password")

    with pytest.raises(FilterError) as caught:
        CALLS[kind](only(kind, fail))
    response = response_for(caught.value)
    assert response.status_code == 500
    assert b"password" not in response.body
    assert "Traceback" in caplog.text
    assert "the password" in caplog.text


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Prompt, lambda item: False),
        (Prompt, lambda item: "text"),
        (Prompt, lambda item: replace(item, texts={})),
        (Prompt, lambda item: replace(item, texts={"prompt": None})),
        (Prompt, lambda item: replace(item, texts={"prompt": "a", "width": "9999"})),
        (Prompt, lambda item: replace(item, pictures=(Image.new("RGB", (1, 1)),))),
        (Picture, lambda item: item.pixels),
        (Picture, lambda item: item.pixels.fill(0)),
        (Picture, lambda item: replace(item, pixels=item.pixels / 2)),
        (Picture, lambda item: replace(item, pixels=item.pixels[1:])),
        (Clip, lambda item: replace(item, fps=1.0)),
        (Clip, lambda item: replace(item, sound=Sound(np.zeros(5), 8000))),
        (File, lambda item: replace(item, data=b"")),
        (File, lambda item: replace(item, data=encode_image(PIXELS, "jpeg"))),
    ],
)
def test_an_answer_that_cannot_apply_is_a_fault(kind, change):
    with pytest.raises(FilterError):
        CALLS[kind](only(kind, change))


def test_a_function_a_class_and_an_instance_are_filters():
    delivery = Delivery.load([f"{samples.__name__}:{name}" for name in ("passes", "Counter", "counter")])
    CALLS[Picture](delivery)
    assert delivery.has_filters
    assert delivery.hooks[1].call.seen == 2
    assert delivery.hooks[2].call is samples.counter


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("samples.passes", "takes package.module:name"),
        ("absent_module:check", "add its folder to PYTHONPATH"),
        (f"{samples.__name__}:absent", "has no attribute 'absent'"),
        (f"{samples.__name__}:PIXELS", "must be a function of one item"),
        (f"{samples.__name__}:takes_two", "must be a function of one item"),
        (f"{samples.__name__}:waits", "must not be async"),
        (f"{samples.__name__}:Exits", "SystemExit"),
    ],
)
def test_an_unusable_filter_stops_the_start(name, message):
    with pytest.raises(ConfigError, match=message):
        Delivery.load([name])
