"""A worker's lanes: the threads on which the encoder and the decoder work beside the denoiser."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.config.stages import Stage
from impasto.parallel.mesh import Mesh

T = TypeVar("T")


def stage_meshes(model: Model, stages: frozenset[Stage], mesh: Mesh) -> dict[Stage, Mesh]:
    """Each stage's mesh. A stage whose work the ranks do not share gets none of the denoiser's groups."""
    meshes = dict.fromkeys(stages, mesh)
    shares_vae = mesh.vae is None or mesh.vae.size > 1
    # A model that only starts from pictures encodes each on every rank alone, so that its encoder keeps its lane.
    encodes_pictures = max(model.family.settings.picture_counts(model.checkpoint)) > 0
    shares_encoder = mesh.text.size > 1 or (shares_vae and encodes_pictures)
    if Stage.ENCODE in stages and not shares_encoder:
        meshes[Stage.ENCODE] = Mesh(world=mesh.hosts)
    if Stage.DECODE in stages and not shares_vae:
        meshes[Stage.DECODE] = Mesh()
    return meshes


def overlapping_stages(config: EngineConfig, meshes: dict[Stage, Mesh], device: torch.device) -> frozenset[Stage]:
    """The stages that get a lane of their own.

    One that shares the denoiser's groups does not: NCCL can deadlock when ranks start two collectives in different
    orders. With offloading none does, since the device has room for one stage's weights at a time. Nor does
    any on several CPU cores: each lane would have threads for all of them, and OpenMP then sleeps at every barrier.
    """
    has_several_cores = device.type == "cpu" and torch.get_num_threads() > 1
    if config.offloads or has_several_cores or len(meshes) == 1:
        return frozenset()
    return frozenset(stage for stage, mesh in meshes.items() if mesh is not meshes.get(Stage.DENOISE))


class Lanes:
    """A lasting thread for each overlapping stage, with its own stream on an accelerator."""

    def __init__(self, stages: frozenset[Stage], device: torch.device) -> None:
        self.stages = stages
        self._threads = {stage: ThreadPoolExecutor(1, stage, _take_a_stream, (device,)) for stage in stages}

    def start(self, stage: Stage, work: Callable[[], T]) -> Future[T]:
        return self._threads[stage].submit(work)

    def run(self, stage: Stage, work: Callable[[], T]) -> T:
        """The work's result, from the stage's lane or else from the caller's thread."""
        return self.start(stage, work).result() if stage in self.stages else work()


def _take_a_stream(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)  # which is each thread's own
        torch.accelerator.set_stream(torch.Stream(device))
