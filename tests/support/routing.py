"""Rounding can change a token's experts where two score nearly alike, and the picture then moves by many levels."""

from contextlib import ExitStack, contextmanager

from impasto.families.hunyuan.blocks import Layers

_LEAST_MARGIN = 2e-5  # in float32, processors and layouts move a margin by about 1e-6


@contextmanager
def without_near_ties(rank):
    """For the run that makes a reference. It fails on every machine where a comparison would fail on a few."""
    margins = []

    def watch(layers):
        def note_margin(_router, _inputs, scores):
            *_, last_chosen, runner_up = scores.topk(layers.choices + 1).values.T
            margins.extend((last_chosen - runner_up).tolist())

        return layers.router.register_forward_hook(note_margin)

    with ExitStack() as hooks:
        for layers in rank.family.modules():
            if isinstance(layers, Layers):
                hooks.enter_context(watch(layers))
        yield
    least = min(margins, default=_LEAST_MARGIN)
    assert least >= _LEAST_MARGIN, f"two experts score within {least:.1e}, so give this request another seed"
