"""Workers keep one host copy of the offloaded weights that they have alike."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from impasto.accel.host_memory import host_copy
from impasto.accel.offload import Offload
from tests.support.fork_server import PRELOADED
from tests.support.requests import plain_request
from tests.support.server import Server
from tests.support.stock import assert_same_picture, decode_picture

CPU = torch.device("cpu")


def shared_copies(pid="self"):
    """The inode of each copy that a process has mapped, by its address."""
    rows = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/memfd:weights-" in line]
    return {int(row[0].partition("-")[0], 16): row[4] for row in rows}


def inode_of(copy):
    return shared_copies()[copy.data_ptr()]


def weights(seed=0):
    return torch.randint(256, (100_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def offload_a_common_layer_and_a_shard(folder):
    """As two offloads of one process. Returns the copies that they map."""
    before = shared_copies()
    layers = []
    for value in (7.0, float(dist.get_rank())):
        layers.append(nn.Linear(64, 1, bias=False).requires_grad_(False))
        layers[-1].weight.fill_(value)
        Offload(CPU, True, folder).add(layers[-1], [])
    dist.barrier()
    assert [layer(torch.ones(64)).item() for layer in layers] == [64 * 7, 64 * dist.get_rank()]
    return {inode for address, inode in shared_copies().items() if address not in before}


def test_ranks_share_the_layers_that_they_have_alike_and_no_others(world, tmp_path):
    first, second = world(2).run(offload_a_common_layer_and_a_shard, tmp_path)
    assert (len(first), len(second), len(first & second)) == (2, 2, 1)


def test_weights_that_differ_in_one_byte_are_not_shared(tmp_path):
    changed = weights()
    changed[1] += 1
    copies = [host_copy([each], tmp_path) for each in (weights(), changed, changed)]
    assert len(list(tmp_path.iterdir())) == 1, "their samples are the same"
    assert inode_of(copies[0]) != inode_of(copies[1]) == inode_of(copies[2])
    assert torch.equal(copies[1][: len(changed)], changed)


def hold_until_killed(folder, connection):
    copy = host_copy([weights()], folder)
    connection.send(inode_of(copy))
    signal.pause()


@pytest.mark.parametrize("has_heir", [True, False])
def test_a_copy_lasts_as_long_as_any_holder_and_a_kill_leaves_only_a_note(has_heir, tmp_path):
    ours, theirs = PRELOADED.Pipe()
    holder = PRELOADED.Process(target=hold_until_killed, args=(tmp_path, theirs), daemon=True)
    holder.start()
    theirs.close()
    try:
        inode = ours.recv()
        heirs = [host_copy([weights()], tmp_path)] if has_heir else []
    finally:
        holder.kill()
        holder.join()
    assert sum(note.stat().st_size for note in tmp_path.iterdir()) < 100
    restarted = host_copy([weights()], tmp_path)
    assert torch.equal(restarted[:100_000], weights())
    assert (inode_of(restarted) == inode) == bool(heirs)


def test_a_copy_needs_no_room_in_dev_shm_and_is_freed_with_its_tensor(tmp_path):
    copy = host_copy([weights()], tmp_path)
    (note,) = tmp_path.iterdir()
    descriptor = Path(note.read_text())
    assert descriptor.stat().st_dev != Path("/dev/shm").stat().st_dev
    inode = inode_of(copy)
    del copy
    assert not os.path.lexists(descriptor) and inode not in shared_copies().values()


def test_a_worker_that_cannot_share_keeps_a_copy_of_its_own(tmp_path):
    shutil.rmtree(tmp_path)
    copy = host_copy([weights(), weights(1)], tmp_path)
    assert torch.equal(copy[:200_000], torch.cat([weights(), weights(1)]))
    assert copy.data_ptr() not in shared_copies()


@pytest.mark.slow
def test_a_servers_replicas_share_their_copies_and_leave_nothing(checkpoint, stock, tmp_path):
    flags = "--num-replicas=2", "--enable-layerwise-offload", "--dtype=float32", "--enforce-eager"
    request = plain_request("qwen-image")
    with Server(checkpoint("qwen-image"), *flags, env={"TMPDIR": str(tmp_path)}) as server:
        server.wait_for_replicas(2)
        first, second = (set(shared_copies(worker.pid).values()) for worker in server.workers())
        assert first and first == second
        picture = decode_picture(server.generate(**request).json()["data"][0]["b64_json"])
        assert_same_picture(picture, stock("qwen-image").pixels(**request))
        server.process.terminate()
        server.process.wait(120)
    assert not list(tmp_path.glob("impasto-*"))
