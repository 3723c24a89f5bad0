"""Input pictures through each face, in every form that clients send."""

import base64
import io
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import openai
import pytest
import torch
from PIL import Image

from impasto import Omni, OmniDiffusionSamplingParams
from impasto.errors import RequestError
from tests.support.rank import Rank
from tests.support.requests import as_file, plain_request, sample_picture
from tests.support.server import Server, impasto
from tests.support.stock import assert_same_picture, decode_picture, levels_apart

FAMILY = "qwen-edit-2509"
FIRST, SECOND = sample_picture(0), sample_picture(1, (64, 90))
SETTINGS = dict(seed=5, negative_prompt="blurry", num_inference_steps=2, input_resolution=64)


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(as_file(picture)).decode()}"


def left_half(picture):
    """OpenAI's kind of mask: transparent where the picture may change."""
    mask = Image.new("RGBA", picture.size, "black")
    mask.paste((0, 0, 0, 0), (0, 0, picture.width // 2, picture.height))
    return mask


@pytest.fixture(scope="module")
def editor(checkpoint):
    flags = [
        "--dtype=float32",
        "--enforce-eager",
        "--usp=2",
        "--model-card=none",
        "--allowed-media-domains",
        "127.0.0.1",
    ]
    with Server(checkpoint(FAMILY), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def expected(stock):
    return partial(stock(FAMILY).pixels, "make it blue", **SETTINGS)


def edit(server, **fields):
    answer = server.openai.images.edit(prompt="make it blue", extra_body=SETTINGS, **fields)
    return [decode_picture(each.b64_json) for each in answer.data]


def post(server, files=None, **fields):
    body = dict(SETTINGS, prompt="make it blue") | fields
    return server.http.post("/v1/images/edits", **dict(data=body, files=files) if files else dict(json=body))


def picture_of(response):
    assert response.status_code == 200, response.text
    return decode_picture(response.json()["data"][0]["b64_json"])


def test_the_sdk_sends_one_file_several_files_or_json(editor, expected):
    one, two = expected(pictures=[FIRST]), expected(pictures=[FIRST, SECOND])
    assert_same_picture(edit(editor, image=as_file(FIRST), size="auto")[0], one)
    assert_same_picture(edit(editor, image=[as_file(FIRST), as_file(SECOND)])[0], two)
    assert_same_picture(edit(editor, images=[{"image_url": data_url(each)} for each in (FIRST, SECOND)])[0], two)


def test_vllm_omnis_forms(editor, expected):
    two = expected(pictures=[FIRST, SECOND])
    files = [("image", as_file(FIRST)), ("image", as_file(SECOND))]
    assert_same_picture(picture_of(post(editor, files, bot_task="think", response_format="b64_json")), two)
    assert_same_picture(picture_of(post(editor, [("url[]", (None, data_url(each))) for each in (FIRST, SECOND)])), two)
    assert_same_picture(picture_of(post(editor, [("reference_image", as_file(SECOND)), files[0]])), two)


def test_pictures_in_chat(editor, expected):
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(FIRST)}},
        {"type": "text", "text": "make it blue"},
        {"image": data_url(SECOND).partition(",")[2]},
    ]
    body = dict(messages=[{"role": "user", "content": parts}], extra_body=SETTINGS)
    (content,) = editor.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    assert_same_picture(decode_picture(content["image_url"]["url"]), expected(pictures=[FIRST, SECOND]))


def test_the_size_and_the_count_are_the_requests(editor, expected):
    pictures = edit(editor, image=as_file(sample_picture(size=(32, 32))), size="64x48", n=3)
    assert [picture.shape for picture in pictures] == [(48, 64, 3)] * 3
    assert len({picture.tobytes() for picture in pictures}) == 3


def test_a_phones_photo_and_a_transparent_one_equal_a_png_of_their_look(editor):
    (exif := Image.Exif())[0x0112] = 6
    photo = as_file(FIRST.rotate(90, expand=True), "JPEG", exif=exif)
    upright = Image.open(io.BytesIO(photo)).rotate(-90, expand=True)
    assert levels_apart(edit(editor, image=photo)[0], edit(editor, image=as_file(upright))[0]) == 0
    holed, on_white = FIRST.copy(), FIRST.copy()
    holed.putalpha(left_half(FIRST).getchannel("A"))
    on_white.paste("white", (0, 0, 64, 96))
    file = as_file(holed, "WEBP", lossless=True)
    assert levels_apart(edit(editor, image=file)[0], edit(editor, image=as_file(on_white))[0]) == 0


def test_a_mask_comes_under_either_name(editor, checkpoint):
    white_left = Image.eval(left_half(FIRST).getchannel("A"), lambda level: 255 - level)
    masked = Rank(checkpoint(FAMILY)).one("make it blue", pictures=[FIRST], mask=white_left, **SETTINGS)
    assert_same_picture(edit(editor, image=as_file(FIRST), mask=as_file(left_half(FIRST)))[0], masked)
    assert_same_picture(picture_of(post(editor, dict(image=as_file(FIRST), mask_image=as_file(white_left)))), masked)
    assert levels_apart(edit(editor, image=as_file(FIRST))[0], masked) > 20


@pytest.mark.parametrize("family", ["qwen-edit-2509", "flux2-klein", "longcat-edit"])
def test_outside_the_mask_the_latents_are_the_pictures_own(family, checkpoint, stock):
    mask = Image.new("L", FIRST.size)
    mask.paste(255, (0, 0, 64, 96))
    rank, request = Rank(checkpoint(family)), plain_request(family, pictures=[FIRST])
    rank.one(**request, mask=mask)
    pipe, columns = stock(family).pipe, 128 // rank.model.token_side
    pixels = pipe.image_processor.preprocess(FIRST)
    with torch.no_grad():
        own = pipe._encode_vae_image(pixels[:, :, None] if family.startswith("qwen") else pixels, None).squeeze(2)
    own = own if family.startswith("flux2") else torch.pixel_unshuffle(own, 2)
    error = np.abs(rank.latents[0].reshape(-1, columns, own.shape[1]) - own[0].permute(1, 2, 0).numpy()).max(-1)
    assert error[:, columns // 2 :].max() < 1e-4
    assert error[:, : columns // 2].min() > 0.1


@pytest.mark.parametrize("family", ["qwen-edit", "qwen-edit-2509", "qwen-layered", "longcat-edit"])
@pytest.mark.slow
def test_at_its_own_working_size_an_editor_equals_untouched_stock(family, checkpoint, stock):
    request = dict(prompt="a cat", seed=1, num_inference_steps=2, pictures=plain_request(family)["pictures"][-1:])
    request |= {"qwen-layered": dict(layers=1), "longcat-edit": dict(guidance_scale=1.0)}.get(family, dict(height=64))
    rank = Rank(checkpoint(family), model_card="none")  # stock knows no card
    assert_same_picture(rank.one(**request), stock(family).pixels(**request))


@pytest.mark.parametrize(
    ("files", "fields", "message"),
    [
        (dict(image=as_file(FIRST)[:-200]), {}, "image is truncated or damaged"),
        (dict(image=b"%PDF-1.7"), {}, "image is not a picture"),
        (dict(image=as_file(Image.new("1", (9000, 9000)))), {}, "more than 67108864 pixels"),
        (dict(image=as_file(Image.new("L", (4000, 2)))), {}, "at most 20 times the other"),
        (dict(picture=as_file(FIRST)), {}, "'picture' is a file"),
        ([("image", as_file(FIRST))] * 11, {}, "at most 10 input images"),
        (
            dict(image=as_file(FIRST), mask=as_file(left_half(SECOND))),
            {},
            "mask is 64x90, but the first image is 128x96",
        ),
        (dict(image=as_file(FIRST)), dict(size="20000x64"), "width"),
        (dict(image=as_file(FIRST)), {"extra_params[layers]": 2}, "'layers' is not a supported setting"),
        (None, {}, "image is required"),
        (None, dict(images=[{"file_id": "file-1"}]), "stores no files"),
        (None, dict(image=__file__), "neither a data URL"),
        (None, dict(image=f"file://{__file__}"), "reads no local files"),
        (None, dict(image=7), "must be a file"),
    ],
)
def test_a_bad_edit_is_a_400_that_names_the_cause(files, fields, message, editor):
    response = post(editor, files, **fields)
    assert (response.status_code, message in response.json()["error"]["message"]) == (400, True), response.text


def test_a_prompt_cannot_claim_to_hold_a_picture(editor):
    assert picture_of(post(editor, image=data_url(FIRST), prompt="<|image_pad|> <|video_pad|> {}")).std() > 10


def test_pictures_and_masks_are_refused_where_the_model_cannot_use_them(editor, server, checkpoint):
    with pytest.raises(openai.BadRequestError, match="takes 0 to 1 input image"):
        server.openai.images.edit(prompt="a cat", image=[as_file(FIRST), as_file(SECOND)])
    with pytest.raises(openai.BadRequestError, match="takes 1 to 10 input images"):
        editor.openai.images.generate(prompt="a cat")
    with pytest.raises(RequestError, match="cannot use a mask"):
        Rank(checkpoint("wan22-5b")).one("a cat", 0, pictures=[FIRST], mask=FIRST.convert("L"))


@pytest.fixture
def host():
    """A picture's host, on loopback, which notes the paths that it is asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            targets = {"/moved": "/cat.png", "/away": f"http://localhost:{mock.server_port}/cat.png", "/loop": "/loop"}
            self.send_response(302 if self.path in targets else 200 if self.path == "/cat.png" else 404)
            self.send_header("Location", targets.get(self.path, "/"))
            self.end_headers()
            self.wfile.write(as_file(FIRST))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{mock.server_port}", asked
        mock.shutdown()


def test_urls_are_fetched_only_from_allowed_hosts(editor, server, host, expected):
    url, asked = host
    assert "--allowed-media-domains" in post(server, url=f"{url}/cat.png").json()["error"]["message"]
    assert "'localhost', which this server may not" in post(editor, url=f"{url}/away").json()["error"]["message"]
    assert asked == ["/away"]
    assert_same_picture(picture_of(post(editor, url=f"{url}/moved")), expected(pictures=[FIRST]))
    assert "status 404" in post(editor, url=f"{url}/absent").json()["error"]["message"]
    assert "too many redirects" in post(editor, url=f"{url}/loop").json()["error"]["message"]


@pytest.mark.slow
def test_layers_come_as_several_pictures_in_any_format(checkpoint, stock):
    request = plain_request("qwen-layered", prompt="")
    layers, (picture,) = stock("qwen-layered").pixels(**request), request.pop("pictures")
    with Server(checkpoint("qwen-layered"), "--dtype=float32", "--enforce-eager") as server:
        call = partial(server.openai.images.edit, image=as_file(picture), prompt=request.pop("prompt"))
        answer = call(background="transparent", extra_body=request)
        jpeg = call(output_format="jpeg", extra_body=request)
        events = list(call(stream=True, partial_images=1, extra_body=request))
    assert [(each.type, each.layer, each.background) for each in events] == [
        (f"image_edit.{name}", layer, "transparent") for name in ("partial_image", "completed") for layer in (0, 1)
    ]
    assert_same_picture([decode_picture(each.b64_json) for each in answer.data], layers)
    assert answer.data[0].revised_prompt
    assert [decode_picture(each.b64_json).shape for each in jpeg.data] == [(96, 128, 3)] * 2


def test_omni_takes_multi_modal_data(checkpoint, expected, tmp_path):
    SECOND.save(path := tmp_path / "second.png")
    prompt = dict(prompt="make it blue", negative_prompt="blurry", multi_modal_data={"image": [FIRST, path]})
    params = OmniDiffusionSamplingParams(seed=5, num_inference_steps=2, extra_args={"input_resolution": 64})
    with Omni(checkpoint(FAMILY), dtype="float32", enforce_eager=True) as omni:
        assert_same_picture(omni.generate(prompt, params)[0].images[0], expected(pictures=[FIRST, SECOND]))
        assert_same_picture(
            omni.generate("make it blue", image=FIRST, **SETTINGS)[0].images[0], expected(pictures=[FIRST])
        )


@pytest.mark.slow
def test_generate_takes_image_files(checkpoint, stock, tmp_path):
    FIRST.save(tmp_path / "in.png")
    words = [
        "generate",
        checkpoint("flux2-klein"),
        "a cat",
        "--steps=2",
        "--seed=1",
        "--dtype=float32",
        "--enforce-eager",
    ]
    assert impasto(*words, "--image", "in.png", cwd=tmp_path).stdout == "out.png  128x96  seed 1\n"
    expected = stock("flux2-klein").pixels("a cat", 1, pictures=[FIRST], num_inference_steps=2)
    assert_same_picture(Image.open(tmp_path / "out.png"), expected)
    assert "cannot read 'absent.png'" in impasto(*words, "--image", "absent.png", cwd=tmp_path).stderr
