"""One copy of the model: a group of workers, and the loop that feeds it the scheduler's commands."""

import asyncio
import time

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.engine.ledger import Ledger
from impasto.engine.scheduler import Scheduler
from impasto.engine.status import State
from impasto.executors.group import make_group
from impasto.messages import Job, Ready, Step


class Replica:
    def __init__(self, index: int, config: EngineConfig, model: Model, ledger: Ledger) -> None:
        self.index = index
        self.state: State = "starting"
        self.workers = make_group(config, model, index)
        self.restarts = -1
        self.last_error: str | None = None
        self._model = model
        self._config = config
        self._max_jobs = config.max_num_seqs if model.has_family else 1
        self._ledger = ledger
        self._has_work = asyncio.Event()
        self.scheduler = self._new_scheduler()

    async def start(self) -> Ready:
        """Returns when the workers have loaded and warmed up. Jobs may be added meanwhile."""
        self.workers = make_group(self._config, self._model, self.index)
        self.restarts += 1
        ready = await self.workers.start()
        self.scheduler.token_budget = self._config.max_num_batched_tokens or ready.token_budget
        self.state = "ready"
        return ready

    async def serve(self) -> None:
        """Runs until a worker is lost, and raises the cause."""
        receiving = asyncio.ensure_future(self.workers.receive())
        while True:
            command = self.scheduler.next_command()
            if command is None:
                self._has_work.clear()
                woken = asyncio.ensure_future(self._has_work.wait())
                try:
                    await asyncio.wait([woken, receiving], return_when=asyncio.FIRST_COMPLETED)
                except asyncio.CancelledError:
                    receiving.cancel()
                    raise
                finally:
                    woken.cancel()
                if receiving.done():
                    receiving.result()
                continue
            self._ledger.begin(command)
            started = time.perf_counter()
            self.workers.send(command)
            answers = await receiving
            receiving = asyncio.ensure_future(self.workers.receive())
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

    def reset(self, state: State) -> None:
        """Forgets every job, after the workers were lost."""
        self.state = state
        self.scheduler = self._new_scheduler()

    def _new_scheduler(self) -> Scheduler:
        layout = self._config.parallel_config
        decodes_at_once = 1 if layout.vae_patch_parallel_size > 1 else layout.world_size
        return Scheduler(self._max_jobs, token_budget=0, decodes_at_once=decodes_at_once)
