"""The record in each format, and files that are damaged, foreign or hostile."""

import io
import json
from contextlib import suppress
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from impasto.delivery.reading import read_record
from impasto.delivery.record import Adapter, Record
from impasto.delivery.replay_engine import recorded_engine_settings
from impasto.errors import ConfigError
from impasto.media.images import encode_image
from tests.delivery.samples import FORMATS, PIXELS, file_of, record


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "file"

    def read(data):
        path.write_bytes(data)
        return read_record(path)

    return read


def decoded(data, kind):
    if kind != "mp4":
        return np.asarray(Image.open(io.BytesIO(data)))
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def with_note(**changes):
    return encode_image(PIXELS, note=json.dumps(record().model_dump() | changes))


@pytest.mark.parametrize(("kind", "quality"), FORMATS)
@settings(max_examples=8)
@given(prompt=st.text())
@example(prompt="\0</impasto:record>&amp;]]>\x7f\r\n\N{GRINNING FACE}" * 10_000)
def test_any_prompt_comes_back_and_the_pixels_stay(read, kind, quality, prompt):
    made = record(prompt=prompt)
    data = file_of(kind, quality, made)
    assert read(data) == made
    assert np.array_equal(decoded(data, kind), decoded(file_of(kind, quality), kind))
    assert kind != "mp4" or data.index(b"moov") < data.index(b"mdat")


def test_standard_tools_read_it():
    made = record(prompt="<a> & \0 é")
    png, jpeg, webp = (Image.open(io.BytesIO(file_of(kind, 90, made))).info for kind in ("png", "jpeg", "webp"))
    with av.open(io.BytesIO(file_of("mp4", made=made))) as container:
        notes = [png["impasto"], jpeg["comment"].removeprefix(b"impasto:"), container.metadata["comment"]]
    notes.append(ElementTree.fromstring(webp["xmp"]).find(".//{urn:impasto:xmp:1}record").text)
    assert [json.loads(note) for note in notes] == [made.model_dump()] * 4


def saved(kind, texts=None, comment=None):
    chunks = PngInfo()
    for key, text in (texts or {}).items():
        chunks.add_text(key, text)
    exif = Image.Exif()
    if comment:
        exif.get_ifd(0x8769)[0x9286] = b"UNICODE\0" + comment.encode("utf-16-be")
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).save(buffer, kind, pnginfo=chunks, exif=exif)
    return buffer.getvalue()


REFUSED = {
    "empty": (b"", "is damaged, or is not a PNG"),
    "gif": (saved("gif"), "is damaged, or is not a PNG"),
    "stripped": (saved("webp"), "holds no settings"),
    "plain clip": (file_of("mp4"), "holds no settings"),
    "a1111 png": (saved("png", {"parameters": "a cat\nSteps: 20"}), "AUTOMATIC1111"),
    "a1111 jpeg": (saved("jpeg", comment="a cat\nSteps: 20"), "AUTOMATIC1111"),
    "comfy": (saved("png", {"prompt": '{"3": {"class_type": "KSampler"}}'}), "ComfyUI"),
    "cut": (encode_image(PIXELS, note='{"impasto": 1, "mod'), "damaged: they are not JSON"),
    "deep": (encode_image(PIXELS, note="[" * 100_000), "are damaged"),
    "newer": (encode_image(PIXELS, note='{"impasto": 2}'), "of version 2.*upgrade Impasto"),
    "seed": (with_note(seed="7"), "damaged: seed"),
    "code": (with_note(engine={"trust_remote_code": True}), "cannot set 'trust_remote_code'"),
    "environment": (with_note(engine={"env": {"LD_PRELOAD": "x"}}), "cannot set 'env'"),
    "folder": (with_note(weights={"download_dir": "/x"}), "cannot set 'download_dir'"),
    "adapter": (with_note(asked={"lora": "/dev/zero"}), "cannot set 'lora'"),
    "revision": (with_note(engine={"revision": "../../x"}), "is no revision"),
    "other spelling": (with_note(engine={"quantization": {"method": "gguf"}}), "damaged: quantization"),
    "escape": (with_note(inputs={"\x1b[2J": []}), r"damaged: inputs.\\x1b"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_cannot_be_followed_says_why(read, case):
    data, message = REFUSED[case]
    with pytest.raises(ConfigError, match=message):
        read(data)


@pytest.mark.parametrize(("kind", "quality"), FORMATS)
def test_damage_anywhere_gives_a_record_or_a_message(read, kind, quality):
    whole = file_of(kind, quality, record())
    outcomes = set()
    for place in np.random.default_rng(0).integers(0, len(whole), 30):
        for data in (whole[: place // 8], whole[:place] + b"\xff" + whole[place + 1 :]):
            try:
                outcomes.add(type(read(data)))
            except ConfigError as error:
                assert str(error).isprintable()
                outcomes.add(ConfigError)
    assert outcomes == {Record, ConfigError}


NAMES = st.sampled_from(["demo", "a/b", "/dev/zero", "dtype", "controlnet", "component_paths", "cache_config", "env"])
VALUES = st.recursive(
    st.none() | st.integers() | NAMES | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@given(field=st.sampled_from(sorted(Record.model_fields)), value=VALUES)
def test_no_value_gives_the_engine_a_foreign_setting_or_strange_weights(read, field, value):
    with suppress(ConfigError):
        found = recorded_engine_settings(read(with_note(**{field: value})), {})
        assert found["model"] == "demo"
        assert "env" not in found
        assert "a/b" not in str(found)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(has_paths=False), "'demo', and a server gives only its name; give it as MODEL"),
        (dict(model="stranger/model"), "may not choose what is downloaded; give it as MODEL"),
        (dict(model="/absent/model"), "not on this machine"),
        (dict(model="."), "not on this machine"),
        (dict(model="/dev/zero"), "not on this machine"),
        (dict(weights={"controlnet": "stranger/net"}), "give it as --controlnet"),
        (dict(weights={"component_paths": {"vae": "/absent"}}), "give it as --component-paths.vae"),
        (dict(merged_adapters=[Adapter(name="ink", scale=0.5)]), "'ink' at scale 0.5 .* --lora-path"),
    ],
)
def test_weights_that_the_user_lacks_are_asked_for(changes, message):
    with pytest.raises(ConfigError, match=message):
        recorded_engine_settings(record(**changes), {})


def test_released_and_cached_models_are_taken(tmp_path):
    (tmp_path / "models--my--model").mkdir()
    for model in ("Qwen/Qwen-Image", "my/model"):
        found = recorded_engine_settings(record(model=model, engine={"revision": "abc"}), {"download_dir": tmp_path})
        assert found == {"model": model, "revision": "abc"}


def test_flags_beat_the_recorded_engine(tmp_path):
    made = record(
        engine={"dtype": "float16", "revision": "abc", "cache_backend": "step_cache", "cache_config": {}},
        weights={"transformer_weights_path": "/absent", "component_paths": {"vae": str(tmp_path)}},
        merged_adapters=[Adapter(name="ink.safetensors", scale=0.5)],
    )
    flags = dict(model="a/b", dtype="float32", cache_backend="none", lora_path=["x/ink.safetensors"])
    found = recorded_engine_settings(made, flags | dict(component_paths={"transformer": "mine"}))
    assert found == dict(component_paths={"vae": str(tmp_path), "transformer": "mine"}, lora_scale=[0.5])
