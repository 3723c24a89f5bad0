"""One rank's runner, driven directly with the engine's own intake and scheduler."""

from functools import lru_cache

import torch
import torch.distributed as dist

from impasto.accel.compiler import Compiler
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.engine.intake import Intake
from impasto.engine.queue import Task
from impasto.engine.scheduler import Scheduler
from impasto.messages import Admit, Decode, Step
from impasto.parallel.mesh import build_mesh
from impasto.request import Request
from impasto.worker.startup import load_runner


@lru_cache(maxsize=1)
def mesh_for(layout, device_type, world):
    """Only the last layout's groups are kept: each has threads that poll, and hundreds of those stall a machine."""
    for group in [group for group in dist.distributed_c10d._world.pg_map if group is not world]:
        dist.destroy_process_group(group)
    return build_mesh(layout, device_type)


class Rank:
    def __init__(self, folder, compiled=False, device=None, **settings):
        if device is None:
            on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
            device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self.config = build_config(model=folder, **{"dtype": "float32"} | settings)
        self.model = open_model(self.config)
        self.mesh = mesh_for(
            self.config.parallel_config, "cpu" if device.type == "meta" else device.type, dist.group.WORLD
        )
        self.compiler = Compiler(compiled)
        self.runner = load_runner(self.model, self.config, device, self.mesh, self.compiler)
        self.family = self.runner.family
        self.latents = {}  # after the last step, by a request's position in the last run

    def job(self, name, prompt, seed, decode=True, pictures=(), mask=None, voices=(), **settings):
        request = Request(prompt, settings, seed=seed, decode=decode, pictures=pictures, mask=mask, voices=voices)
        (job,) = Intake(self.model, self.config).jobs(name, request)
        return job

    def state(self, **request):
        """Before the first step."""
        job = self.job("only", **request)
        done = self.runner.execute(Admit([job]))
        while self.runner.preparing:
            done = self.runner.execute(Step([job.id]))
        assert not done.failures
        return self.runner.jobs.pop(job.id)[1]

    def run(self, requests, decode=True, join_at=None):
        return [output and output.data for output in self.outputs(requests, decode, join_at)]

    def outputs(self, requests, decode=True, join_at=None):
        """Each request's output, or None where another rank has it. Request i joins before step `join_at[i]`."""
        jobs = [self.job(str(index), decode=decode, **request) for index, request in enumerate(requests)]
        arrivals = list(zip(join_at or [0] * len(jobs), jobs, strict=True))
        scheduler, outputs, steps = Scheduler(max_jobs=64, token_budget=10**9, decodes_at_once=4), {}, 0
        while True:
            for _, job in [arrival for arrival in arrivals if arrival[0] <= steps]:
                scheduler.waiting.add(Task(job, seconds=1))
            arrivals = [arrival for arrival in arrivals if arrival[0] > steps]
            if (command := scheduler.next_command()) is None:
                assert not arrivals
                assert not self.runner.jobs
                return [outputs.get(job.id) for job in jobs]
            if isinstance(command, Decode):
                self.latents |= {
                    int(name.partition("/")[0]): self.runner.jobs[name][1].latents.float().cpu().numpy()
                    for name in command.ids
                }
            done = self.runner.execute(command)
            assert not done.failures
            scheduler.record(command.without(done.unready) if isinstance(command, Step) else command)
            steps += isinstance(command, Step)
            outputs |= done.outputs
            for job in jobs:
                if job.id in scheduler.running and job.id not in self.runner.jobs | self.runner.preparing:
                    del scheduler.running[job.id]

    def one(self, prompt, seed, decode=True, **settings):
        return self.run([dict(settings, prompt=prompt, seed=seed)], decode)[0]
