"""Real workers whose stages run side by side, and the course that they report. Only the order of events is judged."""

import json
import shutil
from contextlib import closing, contextmanager

import pytest

from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.engine.engine import Engine
from impasto.messages import Decode, Encode, Step
from impasto.request import Request
from tests.support.faults import Faults
from tests.support.requests import LONG_PROMPT
from tests.support.selection import slow
from tests.support.server import wait_until
from tests.support.stock import Stock, assert_same_picture

SMALL = dict(height=32, width=32, num_inference_steps=3)


@contextmanager
def started(folder, **settings):
    """An engine, and the list of commands that its workers have answered."""
    settings = dict(dtype="float32", enforce_eager=True, scheduling_policy="fifo", model_card="none") | settings
    with closing(Engine(build_config(model=folder, **settings))) as engine:
        engine.started.result()
        answered = []
        engine._dispatcher.on_command_done = lambda group, pending, now: answered.append(pending)
        yield engine, answered


def commands_of(ticket, answered, kind):
    """Where the request's commands of this kind stand among all that were answered."""
    own = f"{ticket.id}/0"
    return [index for index, each in enumerate(answered) if each.kind is kind and own in each.command.ids]


def is_pending(engine, kind, ticket):
    with engine._driver.lock:
        return bool(commands_of(ticket, list(engine._dispatcher.replicas[0].pending.values()), kind))


@pytest.mark.parametrize("layout", [{}, dict(ulysses_degree=2)], ids=str)
def test_steps_go_on_while_one_request_is_decoded_and_another_encoded(layout, checkpoint, stock, tmp_path):
    faults = Faults(tmp_path)
    with started(checkpoint("z-image"), env=faults.env, **layout) as (engine, answered):
        faults.arm("wait", "long to decode", at="decode")
        faults.arm("wait", "long to encode", at="encode")
        decoded = engine.submit(Request("long to decode", SMALL, seed=0))
        wait_until(lambda: is_pending(engine, Decode, decoded))
        first_step = faults.arm("wait", "a cat", at=1)
        stepped = engine.submit(Request("a cat", SMALL, seed=1))
        wait_until(lambda: is_pending(engine, Step, stepped))
        encoded = engine.submit(Request("long to encode", SMALL, seed=2))
        wait_until(lambda: is_pending(engine, Encode, encoded))

        first_step.unlink()
        wait_until(lambda: len(commands_of(stepped, answered, Step)) == 3)
        assert is_pending(engine, Decode, decoded)
        assert is_pending(engine, Encode, encoded)

        faults.clear()
        tickets = {"long to decode": decoded, "a cat": stepped, "long to encode": encoded}
        for seed, (prompt, ticket) in enumerate(tickets.items()):
            assert_same_picture(ticket.result(180).outputs[0].data, stock("z-image").pixels(prompt, seed, **SMALL))


def test_steps_go_on_while_the_encoder_rewrites_a_prompt(checkpoint, tmp_path):
    faults = Faults(tmp_path)
    with started(checkpoint("longcat"), env=faults.env) as (engine, _):
        first_step = faults.arm("wait", "a cat", at=1)
        plain = engine.submit(Request("a cat", SMALL | dict(enable_prompt_rewrite=False)))
        wait_until(lambda: is_pending(engine, Step, plain))
        faults.arm("wait", at="write")
        rewritten = engine.submit(Request("a dog", SMALL | dict(enable_prompt_rewrite=True)))
        wait_until(lambda: is_pending(engine, Encode, rewritten))

        first_step.unlink()
        plain.result(180)
        assert is_pending(engine, Encode, rewritten)

        faults.clear()
        assert rewritten.result(180).outputs[0].revised_prompt is not None


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("z-image", dict(tensor_parallel_size=2), {Stage.DECODE}),
        slow("z-image", dict(ulysses_degree=2, vae_patch_parallel_size=2), {Stage.ENCODE}),
        slow("qwen-edit", dict(ulysses_degree=2, vae_patch_parallel_size=2), set()),
        slow("z-image", dict(enable_cpu_offload=True), set()),
    ],
    ids=str,
)
def test_a_stage_that_shares_the_denoisers_groups_or_memory_takes_turns_with_it(family, flags, expected, checkpoint):
    with started(checkpoint(family), **flags) as (engine, _):
        assert engine.ready.overlapping == expected


def test_a_second_order_scheduler_takes_all_its_steps(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("wan22"), tmp_path / "heun")
    name = "FlowMatchHeunDiscreteScheduler"
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps({"_class_name": name, "shift": 3.0}))
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"scheduler": ["diffusers", name]}))
    settings = dict(height=32, width=32, num_frames=5, num_inference_steps=4, guidance_scale=3.0)
    progress = []
    with started(folder) as (engine, _):
        ticket = engine.submit(Request("a cat", settings, seed=0), on_progress=lambda *report: progress.append(report))
        assert_same_picture(ticket.result(180).outputs[0].data, Stock(folder).pixels("a cat", 0, **settings))
    assert progress == [(0, 4), *((step, 7) for step in range(1, 8))]  # the first is the front's estimate


def test_a_step_keeps_to_the_budget_with_its_text_counted(checkpoint):
    budget = 2048
    settings = dict(height=32, width=32, num_inference_steps=2, max_sequence_length=512)
    with started(checkpoint("flux1"), max_num_seqs=64, max_num_batched_tokens=budget) as (engine, answered):
        engine.submit(Request(LONG_PROMPT, settings, count=8)).result(180)
    steps = [each.loads for each in answered if each.kind is Step]
    assert min(load.tokens for loads in steps for load in loads) > 512
    assert budget - 600 < max(sum(load.tokens for load in loads) for loads in steps) <= budget
