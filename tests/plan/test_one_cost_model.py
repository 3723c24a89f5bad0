"""The planner and the engine price the same work alike."""

from unittest.mock import patch

import pytest

from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.engine.costs import Costs
from impasto.engine.engine import Engine
from impasto.engine.intake import Intake
from impasto.messages import Admit, Decode, Encode, Ready, Step
from impasto.plan.census import Workload
from impasto.plan.hardware import find_device
from impasto.plan.predict import Forecast
from impasto.request import Request
from impasto.worker.census import count
from tests.support.released import RELEASED, write_released
from tests.support.selection import slow_except

H100 = find_device("h100", 8)


def untimed(device_name="NVIDIA H100 80GB HBM3"):
    """The answer of a worker on such a card, which has timed nothing."""
    return Ready("cuda", "bfloat16", True, 0, 0, device_name=device_name)


def engine_costs(model, config, ready):
    costs = Costs(model.parameters)
    costs.use_configs(model, config)
    costs.calibrate(ready)
    return costs


def forecast(model, config):
    """The planner's, from the census that the engine has."""
    return Forecast(Census.estimate(model, item_bytes=2), Workload.of(model, config, {}), H100, config)


@pytest.mark.parametrize("family", ["flux1", "wan21"])  # whose text joins the picture's tokens, and does not
@pytest.mark.parametrize(
    "layout",
    [{}, dict(tensor_parallel_size=2, ring_degree=2), dict(ulysses_degree=2, use_hsdp=True), dict(encoder_devices=1)],
)
def test_the_engine_starts_from_the_planners_seconds(checkpoint, family, layout):
    config = build_config(model=checkpoint(family), **layout)
    model = open_model(config)
    (job,) = Intake(model, config).jobs("id", Request("a cat", {}))
    steps = job.settings.num_inference_steps
    costs = engine_costs(model, config, untimed())
    planned = forecast(model, config).latency
    commands = [Encode, Admit, *[Step] * steps, Decode]
    assert sum(costs.expected(kind, [job]) for kind in commands) == pytest.approx(planned)
    assert costs.nominal(job, steps) == pytest.approx(planned)


def test_a_real_engine_prices_its_model_by_the_configs(checkpoint):
    config = build_config(model=checkpoint("flux1"), enforce_eager=True)
    with patch.object(Costs, "calibrate"):  # so that its own workers' timings do not count
        engine = Engine(config)
        engine.close()
    costs = engine._dispatcher.costs
    costs.calibrate(untimed())
    planned = forecast(engine.model, build_config())
    assert costs.expected(Step, [planned.load]) == pytest.approx(planned.costs.step.seconds([planned.load]))


@pytest.mark.parametrize("family", slow_except(RELEASED, "qwen-image"))
def test_the_engines_estimate_of_a_released_model_is_near_the_exact_count(family, checkpoint, tmp_path):
    config = build_config(model=write_released(family, checkpoint(family), tmp_path / "m", shallow=False))
    model = open_model(config, weights=False)
    exact = Forecast(Census(**count(model, "bfloat16")), Workload.of(model, config, {}), H100, config)
    assert 1 / 2 < forecast(model, config).latency / exact.latency < 2


def test_an_unknown_card_is_taken_to_be_slower_than_a_known_one(checkpoint):
    config = build_config(model=checkpoint("flux1"))
    model = open_model(config)
    loads = [forecast(model, config).load]
    known = engine_costs(model, config, untimed("NVIDIA L40S"))
    unknown = engine_costs(model, config, untimed("AMD Instinct MI300X"))
    assert unknown.expected(Step, loads) > known.expected(Step, loads)
