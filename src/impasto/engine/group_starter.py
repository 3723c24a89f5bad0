"""Starts groups of workers, each warmed up on what the stage before it has made."""

import asyncio

from impasto.config.stages import GroupSpec, Stage
from impasto.executors.group import WorkerGroup
from impasto.messages import MAIN_LANE, Decode, Ready


class GroupStarter:
    """Keeps the first warm-up's handoffs from the encoders and from the replicas, for every later start."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._encoded: asyncio.Future[dict[str, bytes]] = loop.create_future()
        self._denoised: asyncio.Future[dict[str, bytes]] = loop.create_future()

    async def start(self, group: WorkerGroup, spec: GroupSpec) -> Ready:
        """Returns when each of the group's stages has run. With pools, that waits for other groups' starts."""
        lacks_an_encoder = spec.is_replica and Stage.ENCODE not in spec.stages
        ready = await group.start(await asyncio.shield(self._encoded) if lacks_an_encoder else {})
        made = self._denoised if spec.is_replica else self._encoded
        if ready.samples and not made.done():
            made.set_result(ready.samples)
        if Stage.DECODE in spec.stages and not spec.is_replica:
            await self._warm_up_decoder(group, ready)
        return ready

    async def _warm_up_decoder(self, group: WorkerGroup, ready: Ready) -> None:
        latents = await asyncio.shield(self._denoised)
        lane = Stage.DECODE if Stage.DECODE in ready.overlapping else MAIN_LANE
        group.send(lane, Decode(list(latents), handoffs=latents))
        (done,) = await group.receive()
        for error in done.failures.values():
            raise error
