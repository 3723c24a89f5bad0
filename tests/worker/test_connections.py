"""How ranks meet, and that none first talks to another while serving."""

import shutil
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from impasto import DiffusionParallelConfig
from impasto.errors import ConfigError
from impasto.messages import Team
from impasto.parallel.group import Group
from impasto.worker.connections import open_connections
from impasto.worker.startup import require_one_dtype
from impasto.worker.team import Teams
from tests.support.rank import Rank, mesh_for
from tests.support.requests import plain_request
from tests.support.selection import slow
from tests.support.world import join_world


def connect(layout):
    """Returns the name of the one group that does not run over NCCL."""
    mesh = mesh_for(DiffusionParallelConfig(**layout), "cpu", dist.group.WORLD)
    open_connections(mesh, torch.device("cpu"))
    return mesh.hosts.handle.group_name


def serve(folder, family, layout):
    unguided = dict(negative_prompt=None, true_cfg_scale=1.0) if family == "qwen-image" else {}
    rank = Rank(folder, **layout)
    for settings in ({}, unguided):
        rank.one(**plain_request(family, num_inference_steps=1) | settings)


def connections(calls):
    """What NCCL would have opened for one rank's calls: each communicator, and each direction between two ranks."""
    opened = {(call.group, "communicator") for call in calls}
    for call in calls:
        if call.peer is not None:
            opened.add((call.group, (call.operator, call.peer)))
        elif call.sent is not None:
            opened |= {(call.group, (way, peer)) for way in ("send", "recv_") for peer in range(call.size)}
    return opened


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen-image", dict(ring_degree=2, cfg_parallel_size=2, vae_patch_parallel_size=3, text_encoder_tp_size=2)),
        slow("qwen-image", dict(ulysses_degree=2, cfg_parallel_size=2, use_hsdp=True)),
        slow("qwen-image", dict(ring_degree=4, vae_patch_parallel_size=4, vae_parallel_mode="spatial_shard_height")),
        slow("hunyuan", dict(ulysses_degree=2, tensor_parallel_size=2, enable_expert_parallel=True)),
    ],
    ids=str,
)
def test_requests_use_no_connection_that_the_start_did_not_open(family, layout, checkpoint, world):
    ranks = world(4)
    hosts, *_ = ranks.run(connect, layout)
    opened = [connections(calls) for calls in ranks.calls]
    ranks.run(serve, checkpoint(family), family, layout)
    for at_start, calls in zip(opened, ranks.calls, strict=True):
        used = connections([call for call in calls if call.group != hosts])
        assert used and used <= at_start


def test_the_gpu_tests_bind_nccl_to_a_device_as_a_worker_does(monkeypatch, tmp_path):
    monkeypatch.setattr(dist, "init_process_group", start := Mock())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    join_world(3, 4, "nccl", tmp_path)
    assert start.call_args.args == ("nccl",)
    assert start.call_args.kwargs["device_id"] == torch.device("cuda", 1)


def refusal_of(dtypes):
    try:
        require_one_dtype(dtypes[dist.get_rank()], Group(2, dist.get_rank(), dist.group.WORLD))
    except ConfigError as error:
        return str(error)
    return None


def test_ranks_that_chose_different_dtypes_refuse_to_start(world):
    assert world(2).run(refusal_of, [torch.bfloat16] * 2) == [None, None]
    for refusal in world(2).run(refusal_of, [torch.bfloat16, torch.float32]):
        assert "bfloat16 and float32; give --dtype" in refusal


def poll_after_the_first_member_restarts(members):
    teams = Teams(members[dist.get_rank()], torch.device("cpu"))
    handle = teams.join(Team(members, leader=0)).mesh.world.handle
    store = handle.get_group_store()
    store.set(f"rank {dist.get_rank()}", "here")
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(members[0])
    dist.barrier()
    found = store.check(["rank 0", "rank 1"])  # as NCCL's monitor does
    dist.destroy_process_group(handle)
    return found


def test_a_teams_store_outlives_its_first_members_folder(world, tmp_path):
    for name in "01":
        (tmp_path / name).mkdir()
    members = (str(tmp_path / "0"), str(tmp_path / "1"))
    assert world(2).run(poll_after_the_first_member_restarts, members) == [True, True]
