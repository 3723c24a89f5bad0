"""One copy of the model: a group of workers, and the loop that feeds it the scheduler's commands."""

import asyncio
import time
from typing import Literal

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.engine.ledger import Ledger
from impasto.engine.scheduler import Scheduler
from impasto.executors.local import LocalGroup
from impasto.messages import Job, Ready, Step


class Replica:
    def __init__(self, index: int, config: EngineConfig, model: Model, ledger: Ledger) -> None:
        self.index = index
        self.state: Literal["starting", "ready", "failed"] = "starting"
        self.workers = LocalGroup(config, model, index)
        self._config = config
        self._max_jobs = config.max_num_seqs if model.has_family else 1
        self._ledger = ledger
        self._has_work = asyncio.Event()
        self.scheduler = self._new_scheduler()

    async def start(self) -> Ready:
        """Returns when the workers have loaded and warmed up. Jobs may be added meanwhile."""
        ready = await self.workers.start()
        self.scheduler.token_budget = self._config.max_num_batched_tokens or ready.token_budget
        self.state = "ready"
        return ready

    async def serve(self) -> None:
        """Runs until a worker is lost, and raises the cause."""
        while True:
            command = self.scheduler.next_command()
            if command is None:
                self._has_work.clear()
                await self.workers.unless_lost(self._has_work.wait())
                continue
            self._ledger.begin(command)
            started = time.perf_counter()
            answers = await self.workers.call(command)
            self.scheduler.record(command.without(answers[0].unready) if isinstance(command, Step) else command)
            for answer in answers:
                for job_id in (*answer.outputs, *answer.failures):
                    self.scheduler.forget(job_id)
            self._ledger.record(command, time.perf_counter() - started, answers)

    def add(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.scheduler.add(job)
        self._has_work.set()

    def cancel(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.scheduler.cancel(job.id)

    def reset(self, state: Literal["starting", "failed"]) -> None:
        """Forgets every job, after the workers were lost."""
        self.state = state
        self.scheduler = self._new_scheduler()

    def _new_scheduler(self) -> Scheduler:
        layout = self._config.parallel_config
        decodes_at_once = 1 if layout.vae_patch_parallel_size > 1 else layout.world_size
        return Scheduler(self._max_jobs, token_budget=0, decodes_at_once=decodes_at_once)
