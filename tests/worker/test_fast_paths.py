"""The trials of overlapped exchanges and of graphs, on real ranks. A CPU's "graph" runs its work again."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from impasto.accel.graphs import Graphs
from impasto.messages import Drop
from impasto.parallel.group import Group
from impasto.worker.fast_paths import Trials, can_replay
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.selection import slow
from tests.support.stock import assert_same_picture

FAMILY = "qwen-image"


def recorder(is_stale=False):
    def record(work):
        outputs = work()

        def replay():
            for output, result in zip(outputs, work(), strict=True):
                if not is_stale:
                    output.copy_(result)

        return replay, outputs

    return record


@torch.no_grad()
def trials_of(rank):
    row = rank.family.denoiser.branches(rank.state(**plain_request(FAMILY)))[0]
    return Trials(rank.family.denoiser, rank.mesh, row, rank.compiler.fallbacks)


def run_with_graphs(folder, layout, stale_rank=None):
    rank = Rank(folder, **layout)
    denoiser = rank.family.denoiser
    assert can_replay(denoiser, rank.config)
    record = recorder(dist.get_rank() == stale_rank) if denoiser.device.type == "cpu" else None
    graphs = Graphs(denoiser, 10**6, rank.compiler.fallbacks, record)
    trials = trials_of(rank)
    trials.overlap_exchanges()
    trials.replay_graphs(graphs)
    rank.runner.denoising.forward = graphs
    graphs.replays = 0
    pictures = [rank.one(**request) for request in mixed_requests(FAMILY)]
    return pictures, graphs.replays, rank.runner.execute(Drop([])).fallbacks


LAYOUTS = [dict(cfg_parallel_size=2), dict(ulysses_degree=2), dict(ring_degree=2), dict(tensor_parallel_size=2)]


def check_graphs(world, layout, checkpoint, stock):
    (pictures, replays, fallbacks), *others = world.run(run_with_graphs, checkpoint(FAMILY), layout)
    assert replays > 0 and fallbacks == {}
    assert all(other[1:] == (replays, {}) for other in others)
    for request, picture in zip(mixed_requests(FAMILY), pictures, strict=True):
        assert_same_picture(picture, stock(FAMILY).pixels(**request))


@pytest.mark.parametrize("layout", [LAYOUTS[0], *map(slow, LAYOUTS[1:])], ids=str)
def test_ranks_capture_and_replay_together(layout, world, checkpoint, stock):
    check_graphs(world(2), layout, checkpoint, stock)


@pytest.mark.gpu(2)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_real_graphs_hold_nccls_collectives(layout, world, checkpoint, stock):
    check_graphs(world(2, "nccl"), layout, checkpoint, stock)


def test_a_graph_that_is_wrong_on_one_rank_is_used_on_none(world, checkpoint, stock):
    results = world(2).run(run_with_graphs, checkpoint(FAMILY), dict(ulysses_degree=2), 1)
    assert [result[1:] for result in results] == [(0, {"cuda_graph": 1})] * 2
    assert_same_picture(results[0][0][0], stock(FAMILY).pixels(**mixed_requests(FAMILY)[0]))


def replays_despite_failed_captures(folder, layout, failures):
    """The last rank cannot capture so many times, after the trials."""
    rank = Rank(folder, **layout)
    left = [0]

    def record(work):
        captured = recorder()(work)
        if left[0] and dist.get_rank() == dist.get_world_size() - 1:
            left[0] -= 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return captured

    graphs = Graphs(rank.family.denoiser, 10**6, rank.compiler.fallbacks, record)
    trials_of(rank).replay_graphs(graphs)
    rank.runner.denoising.forward = graphs
    graphs.replays = 0
    left[0] = failures
    rank.one(**plain_request(FAMILY, height=32, width=32, num_inference_steps=9), decode=False)
    return graphs.replays


@pytest.mark.parametrize(
    ("layout", "failures", "replays"),
    [
        (dict(ulysses_degree=2), 1, [6, 6]),  # seen, failed, seen again, and then replayed
        (dict(tensor_parallel_size=2), 3, [0, 0]),
        slow(dict(cfg_parallel_size=2, ulysses_degree=2), 1, [8, 8, 6, 6]),
    ],
    ids=str,
)
def test_the_ranks_of_a_forward_all_replay_it_or_none_does(layout, failures, replays, world, checkpoint):
    ranks = world(len(replays))
    assert ranks.run(replays_despite_failed_captures, checkpoint(FAMILY), layout, failures) == replays


def try_overlap(folder, is_broken):
    """Whether exchanges overlap afterwards, the most that were in flight, and the fall-backs."""
    rank = Rank(folder, ulysses_degree=2)
    start = Group.start_all_to_all
    in_flight = [0]

    def watched(group, incoming, *arguments):
        wait = start(group, incoming, *arguments)
        in_flight.append(in_flight[-1] + 1)

        def finish():
            wait()
            if is_broken and in_flight[-1] > 1 and group.index == 1:
                incoming.normal_(std=100)  # as if it had been read too early
            in_flight.append(in_flight[-1] - 1)

        return finish

    with patch.object(Group, "start_all_to_all", watched):
        trials_of(rank).overlap_exchanges()
    return rank.family.denoiser.attention.least_wave is not None, max(in_flight), rank.compiler.fallbacks.take()


@pytest.mark.parametrize(("is_broken", "expected"), [(False, (True, 2, {})), (True, (False, 2, {"overlap": 1}))])
def test_exchanges_overlap_only_if_that_changes_nothing_on_any_rank(is_broken, expected, world, checkpoint):
    assert world(2).run(try_overlap, checkpoint(FAMILY), is_broken) == [expected] * 2
