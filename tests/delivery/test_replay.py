"""A record leads back to the jobs that it came from, whatever the defaults have become."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.delivery import Delivery
from impasto.delivery.record import Record
from impasto.delivery.replay_request import check_inputs, recorded_request
from impasto.engine.engine import Prepared
from impasto.engine.intake import Intake
from impasto.errors import ConfigError
from impasto.media.pictures import read_picture
from impasto.request import Request
from impasto.server.bodies.uploads import Uploads
from tests.delivery.samples import CONTEXT
from tests.support.checkpoints import FAMILIES
from tests.support.requests import as_file, plain_request, sample_picture


def front(**settings):
    """The parts of an engine that resolve requests, with no workers."""
    config = build_config(**settings)
    model = open_model(config)
    return SimpleNamespace(config=config, model=model, intake=Intake(model, config), ready=None)


def made(engine, request, output=0):
    """An output's job, and its record as a server writes it."""
    jobs = engine.intake.jobs("id", request)
    origin = Delivery(embeds_settings=True).origin(engine, request, Prepared("id", jobs), CONTEXT)
    return jobs[output], Record.model_validate(json.loads(origin.note(jobs[output].noise.seed)))


def replayed(engine, record, flags):
    (job,) = engine.intake.jobs("id", recorded_request(record, flags, engine))
    return job


def test_changed_defaults_change_nothing(caplog):
    before = front(default_sampling_params=dict(num_inference_steps=7, negative_prompt="black", width=64))
    after = front(default_sampling_params=dict(true_cfg_scale=5, height=32, seed=1, num_outputs_per_prompt=3))
    job, record = made(before, Request("a ring", count=2, generator_device="cuda"), output=1)
    again = replayed(after, record, Request("a ring"))
    assert (dict(again.settings), again.noise) == (dict(job.settings), job.noise)
    assert not caplog.records


def test_a_default_that_cannot_be_set_back_is_named(caplog):
    _, record = made(front(), Request("a ring"))
    replayed(front(default_sampling_params=dict(flow_shift=3)), record, Request("a ring"))
    assert "'flow_shift' was None, and is 3.0 here" in caplog.text


def test_a_flag_beats_its_setting_and_that_settings_rivals(caplog):
    engine = front()
    _, record = made(engine, Request("a ring", dict(sigmas=[1, 0.5], width=64), seed=3))
    job = replayed(engine, record, Request("a dot", dict(num_inference_steps="5"), seed=0))
    assert (job.settings.prompt, job.settings.num_inference_steps, job.settings.sigmas) == ("a dot", 5, None)
    assert (job.settings.width, job.noise.seed) == (64, 0)
    assert not caplog.records


def test_no_secret_is_recorded():
    url = "https://huggingface.co/a/b/resolve/main/c.gguf"
    engine = front(hf_token="hf_secret", env={"KEY": "secret"})
    engine.config = engine.config.model_copy(update={"transformer_weights_path": f"{url}?token=secret"})
    _, record = made(engine, Request("a ring"))
    assert record.weights == {"transformer_weights_path": url}
    assert "secret" not in record.as_note()


def test_inputs_are_asked_for_and_another_is_noticed(caplog):
    file = as_file(sample_picture().convert("RGBA"))
    _, record = made(front(), Uploads(pictures=[file]).added_to(Request("a ring")))
    with pytest.raises(ConfigError, match="give 1 --image"):
        check_inputs(record, Request("a ring"))
    check_inputs(record, Request("a ring", pictures=[read_picture(file, "image")]))
    assert not caplog.records
    check_inputs(record, Request("a ring", pictures=[sample_picture(1)]))
    assert "--image is not what the file was made from" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen-edit", "qwen-layered", "flux1", "sd3-medium", "wan22", "ltx2", "hunyuan", "sdxl", "cogvideo"]
)
def test_an_operators_defaults_are_held_in_each_kind_of_model(checkpoint, family, caplog):
    pictures = [sample_picture()] * FAMILIES[family].pictures
    settings = {name: plain_request(family)[name] for name in FAMILIES[family].request}
    flags = Request("a cat", pictures=pictures)
    job, record = made(front(model=checkpoint(family), default_sampling_params=settings), replace(flags, seed=4))
    caplog.clear()
    again = replayed(front(model=checkpoint(family)), record, flags)
    assert (dict(again.settings), again.noise) == (dict(job.settings), job.noise)
    assert getattr(again.settings, "arguments", None) == getattr(job.settings, "arguments", None)
    assert "may differ" not in caplog.text
