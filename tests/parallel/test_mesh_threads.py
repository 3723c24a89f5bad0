"""Threads of one rank communicate at once, each over a mesh of its own."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from impasto import DiffusionParallelConfig
from impasto.parallel.mesh import build_mesh
from tests.support.rank import mesh_for


def sum_on_three_threads():
    layout = DiffusionParallelConfig(tensor_parallel_size=2)
    meshes = [mesh_for(layout, "cpu", dist.group.WORLD), build_mesh(layout, "cpu"), build_mesh(layout, "cpu")]
    order = [0, 1, 2] if dist.get_rank() == 0 else [2, 1, 0]
    with ThreadPoolExecutor(3) as pool:
        sums = {index: pool.submit(meshes[index].world.sum, torch.tensor([10**index])) for index in order}
    communicators = {id(mesh.world.handle) for mesh in meshes}
    return len(communicators), [sums[index].result().item() for index in range(3)]


def test_meshes_share_no_communicator_so_ranks_may_use_them_in_any_order(world):
    assert world(2).run(sum_on_three_threads) == [(3, [2, 20, 200])] * 2
