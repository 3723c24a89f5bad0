"""Any share of a difference, in any of its forms, is that share of the matrix."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from impasto.accel.side_path import SidePath, SidePaths
from impasto.weights.differences import Full, Hadamard, Kronecker, LowRank, Zero, stacked


def forms():
    """Differences of 12 rows and 10 columns, each with its matrix."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(12, 10), (12, 2), (2, 10), (3, 2), (4, 5)]
    values, up, down, grid, block = (torch.randn(shape, generator=generator) for shape in shapes)
    small = LowRank(up[:4], down[:, :5])
    return [
        (Full(values), values),
        (LowRank(up, down), up @ down),
        (Hadamard(LowRank(up, down), LowRank(up + 1, down)), (up @ down) * ((up + 1) @ down)),
        (Kronecker(grid, Full(block)), torch.kron(grid, block)),
        (Kronecker(grid, small), torch.kron(grid, up[:4] @ down[:, :5])),
        (Zero(12, 10), torch.zeros(12, 10)),
    ]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.data())
def test_a_part_of_a_part_of_a_stack(chosen, data):
    members, matrices = zip(*(forms()[index] for index in chosen), strict=True)
    difference, matrix = stacked(members), torch.cat(matrices)
    for _ in range(2):
        starts = [data.draw(st.integers(0, size - 1)) for size in matrix.shape]
        rows, columns = (
            range(a, data.draw(st.integers(a + 1, size))) for a, size in zip(starts, matrix.shape, strict=True)
        )
        difference, matrix = difference.part(rows, columns), matrix[rows][:, columns]
        torch.testing.assert_close(difference.matrix(), matrix)
        features = torch.linspace(-1, 1, 6 * len(columns)).view(2, 3, -1)
        torch.testing.assert_close(difference(features), features @ matrix.T)
        assert difference(features[:, :0]).shape == (2, 0, len(rows))


def test_side_paths_in_turn_are_one_graph_and_equal_the_changed_weight():
    members, matrices = zip(*forms(), strict=True)
    generator = torch.Generator().manual_seed(1)
    weight, features, outputs, inputs = (torch.randn(n, generator=generator) for n in [(72, 10), (5, 10), 72, (1, 10)])
    difference, matrix = stacked(members), torch.cat(matrices)
    paths = SidePaths(
        [SidePath(difference, outputs), SidePath(difference, None, inputs, torch.ones(1, 72))], [0.5, -0.25]
    )
    changed = weight.lerp((weight + matrix) * (1 + outputs[:, None]), 0.5)
    changed = changed.lerp((changed + matrix) * (1 + inputs), -0.25)
    traced = torch.compile(paths, backend="eager", fullgraph=True)
    product = traced(features, features @ weight.T, lambda each: each @ weight.T)
    torch.testing.assert_close(product, features @ changed.T)
    assert all(each.ndim and not each.requires_grad for each in paths.parameters())
