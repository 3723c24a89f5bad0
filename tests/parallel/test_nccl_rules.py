"""The tests' worlds refuse what NCCL would, though gloo lets it pass."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support import world as worlds
from tests.support.released import FakeCuda
from tests.support.selection import slow
from tests.support.world import World


def first_or_other(first, other):
    return first if dist.get_rank() == 0 else other


def strided_sum():
    dist.all_reduce(torch.ones(2, 3).T)


def different_dtypes():
    dist.broadcast(torch.ones(2, dtype=first_or_other(torch.float32, torch.int32)), src=0)


def different_reductions():
    dist.all_reduce(torch.ones(2), first_or_other(dist.ReduceOp.SUM, dist.ReduceOp.MAX))


def short_send():
    first_or_other(dist.send, dist.recv)(torch.ones(first_or_other(2, 3)), 1 - dist.get_rank())


def splits_that_disagree():
    received, sent = first_or_other(([0, 3], [0, 2]), ([2, 0], [2, 0]))
    dist.all_to_all_single(torch.empty(sum(received)), torch.ones(sum(sent)), received, sent, async_op=True).wait()


def two_groups_in_two_orders():
    groups = [dist.new_group(), dist.new_group()]
    ordered = first_or_other(groups, groups[::-1])
    for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in ordered]:
        work.wait()


def receives_before_sends_outside_a_batch():
    peer = 1 - dist.get_rank()
    for work in [dist.irecv(torch.empty(1), peer), dist.isend(torch.ones(1), peer)]:
        work.wait()


def different_collectives():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    else:
        dist.broadcast(torch.ones(1), src=0)


def a_send_that_nobody_receives():
    if dist.get_rank() == 0:
        dist.isend(torch.ones(1), 1)


def compiled_sum(dtypes, backend):
    def region(tokens):
        doubled = tokens * 2
        dist.all_reduce(doubled)
        return doubled + 1

    torch.compiler.reset()
    tokens = torch.ones(2, dtype=first_or_other(*dtypes))
    return torch.compile(region, fullgraph=True, backend=backend)(tokens).tolist()


@pytest.fixture
def pair(monkeypatch):
    """Not the shared world, since a breach ends its ranks."""
    monkeypatch.setattr(worlds, "_GLANCE", 1)
    yield (world := World(2))
    world.close()


@pytest.mark.parametrize(
    ("breach", "complaint"),
    [
        (strided_sum, "not contiguous"),
        (different_dtypes, "differ in dtype"),
        slow(different_reductions, "differ in reduction"),
        (short_send, r"differ in size: \[2\] and \[3\]"),
        (splits_that_disagree, "1 sends 2, and 0 expects 3"),
        (two_groups_in_two_orders, "different orders"),
        slow(receives_before_sends_outside_a_batch, "different orders"),
        slow(different_collectives, "different orders"),
        (a_send_that_nobody_receives, "never makes the call"),
    ],
)
def test_a_breach_fails_the_run_and_names_its_place(breach, complaint, pair):
    with pytest.raises(pytest.fail.Exception, match=rf"NCCL would not allow this: .*{complaint}.*test_nccl_rules.py:"):
        pair.run(breach)


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_a_collective_in_a_compiled_region_is_held_to_the_rules(backend, pair):
    assert pair.run(compiled_sum, (torch.float32, torch.float32), backend) == [[5, 5]] * 2
    with pytest.raises(pytest.fail.Exception, match="differ in dtype"):
        pair.run(compiled_sum, (torch.float32, torch.int32), backend)


def sum_on_pretended_cuda(device):
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    dist.broadcast_object_list(["anything"], src=0)
    with FakeCuda():
        dist.all_reduce(torch.ones(1, device=torch.device(device)))


def test_where_cuda_is_pretended_a_hosts_tensor_is_refused(pair):
    pair.run(sum_on_pretended_cuda, "cuda:0")
    with pytest.raises(pytest.fail.Exception, match="on the host"):
        pair.run(sum_on_pretended_cuda, "cpu")


def overlapped_exchanges():
    """Rank i sends i rows to each rank, so the first sends none. A ring's hop is in flight meanwhile."""
    rank = dist.get_rank()
    rows = torch.empty(3, 2)
    exchange = dist.all_to_all_single(rows, torch.full((3 * rank, 2), 1.0 * rank), [0, 1, 2], [rank] * 3, async_op=True)
    passed = torch.empty((rank - 1) % 3 + 1)
    hop = [dist.P2POp(dist.irecv, passed, (rank - 1) % 3), dist.P2POp(dist.isend, torch.ones(rank + 1), (rank + 1) % 3)]
    for work in [*dist.batch_isend_irecv(hop), exchange]:
        work.wait()
    return rows[:, 0].tolist(), passed.sum().item()


def test_uneven_empty_and_overlapped_exchanges_are_allowed(world):
    assert world(3).run(overlapped_exchanges) == [([1, 2, 2], passed) for passed in (3, 1, 2)]
    assert [call.operator for call in world(3).calls[0]] == ["alltoall_base_", "recv_", "send"]


def gather_and_let_go(times):
    for _ in range(times):
        dist.all_gather([torch.empty(64), torch.empty(64)], torch.ones(64))
    return times


@pytest.mark.slow
def test_noting_calls_does_not_deadlock_with_gloos_threads(world):
    assert world(2).run(gather_and_let_go, 5000) == [5000] * 2
