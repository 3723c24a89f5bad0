"""Ring attention: each rank keeps its queries, and the keys and values pass round the ring."""

from torch import Tensor

from impasto.attention.kernel import Attended, Kernel, Lengths
from impasto.parallel.group import Group


def ring_attention(
    kernel: Kernel, query: Tensor, keys_and_values: Tensor, lengths: list[Lengths], ring: Group
) -> list[Attended]:
    """The queries' attention to each rank's keys, still to be merged. The next block is in flight while one is used.

    `keys_and_values` is (tokens, key heads, 2, head size), and `lengths` has an entry for each rank's.
    """
    block = keys_and_values.contiguous() if ring.size > 1 else keys_and_values
    parts = []
    for hop in range(ring.size):
        origin = (ring.index - hop) % ring.size  # the rank whose block is here now
        is_last = hop == ring.size - 1
        if not is_last:
            incoming = block.new_empty(sum(lengths[origin - 1].keys), *block.shape[1:])
            wait = ring.transfer(sends=[(ring.index + 1, block)], receives=[(ring.index - 1, incoming)])
        parts.append(kernel(query, block[:, :, 0], block[:, :, 1], lengths[origin], with_lse=True))
        if not is_last:
            wait()
            block = incoming
    return parts
