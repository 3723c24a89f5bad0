"""Where a replica's ranks go, whichever nodes Ray picks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from impasto.config.parallel import DiffusionParallelConfig
from impasto.executors.ray_placement import Slot, rank_order, ranks_per_bundle, visible_gpus
from impasto.parallel.mesh import _AXES

degrees = st.integers(1, 3)


@given(st.fixed_dictionaries(dict.fromkeys(_AXES, degrees)), st.data())
def test_tensor_and_ulysses_groups_share_a_node_and_each_rank_has_its_own_gpu(sizes, data):
    layout = DiffusionParallelConfig(
        ring_degree=sizes["ring"],
        cfg_parallel_size=sizes["cfg"],
        ulysses_degree=sizes["ulysses"],
        tensor_parallel_size=sizes["tensor"],
    )
    size = ranks_per_bundle(layout)
    nodes = [node for _ in range(layout.world_size // size) for node in data.draw(st.sampled_from("abc")) * size]
    offered = [Slot(node, "host", gpu=str(2 * nodes[:place].count(node))) for place, node in enumerate(nodes)]
    slots = [offered[place] for place in rank_order(offered)]
    assert len(set(slots)) == layout.world_size

    mesh = np.array([slot.node for slot in slots]).reshape([sizes[axis] for axis in _AXES])
    for axis in ("tensor", "ulysses"):
        assert (mesh == mesh.take([0], _AXES.index(axis))).all()
    assert np.count_nonzero(mesh.ravel()[1:] != mesh.ravel()[:-1]) == len(set(nodes)) - 1

    for slot in slots:
        gpus, device = visible_gpus(slots, slot)
        assert gpus[device] == slot.gpu
        assert sorted(gpus) == sorted(other.gpu for other in offered if other.node == slot.node)
