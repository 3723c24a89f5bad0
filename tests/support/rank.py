"""One rank's runner, driven directly with the engine's own intake."""

from dataclasses import replace
from functools import lru_cache
from itertools import count

import torch
import torch.distributed as dist

from impasto.accel.compiler import Compiler
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.engine.intake import Intake
from impasto.messages import Admit, Decode, Encode, Step
from impasto.parallel.mesh import build_mesh
from impasto.request import Request
from impasto.worker.fast_paths import choose_attention
from impasto.worker.lanes import stage_meshes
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
        meshes = stage_meshes(self.model, frozenset(Stage), self.mesh)
        self.runner = load_runner(self.model, self.config, device, meshes, self.compiler)
        self.family = self.runner.family
        if device.type == "cuda" and torch.cuda.is_available():  # and is not pretended
            choose_attention(self.family.denoiser, self.config, self.compiler)
        self.latents = {}  # after the last step, by a request's position in the last run

    def job(self, name, prompt, seed, decode=True, pictures=(), mask=None, voices=(), **settings):
        request = Request(prompt, settings, seed=seed, decode=decode, pictures=pictures, mask=mask, voices=voices)
        video, *later_videos = settings.pop("videos", None) or [settings.pop("video", None)]
        request = replace(request, video=video, later_videos=later_videos)
        (job,) = Intake(self.model, self.config).jobs(name, request)
        return job

    @torch.no_grad()
    def prepared(self, job):
        """The job's state before the first step, straight from the stages."""
        return self.family.denoiser.prepare(job.settings, self.family.encoder.run(job.settings), job.noise)

    def admit(self, *jobs):
        """Encodes the jobs and gives them to the denoiser. The answer holds the failures of both stages."""
        failures = self.runner.execute(Encode(list(jobs))).failures
        done = self.runner.execute(Admit([job.id for job in jobs if job.id not in failures]))
        done.failures.update(failures)
        return done

    def finish_preparing(self):
        """Lets every job that writes before it draws do so."""
        running = self.runner.denoising.jobs
        while preparing := [name for name, each in running.items() if each.state is None]:
            assert not self.runner.execute(Step(preparing)).failures

    def state(self, **request):
        """The state before the first step."""
        job = self.job("only", **request)
        assert not self.admit(job).failures
        self.finish_preparing()
        return self.runner.denoising.jobs.pop(job.id).state

    @property
    def held(self):
        """The jobs that any stage holds."""
        return {*self.runner.encoded.held, *self.runner.denoising.jobs, *self.runner.denoised.held}

    def run(self, requests, decode=True, join_at=None):
        return [output and output.data for output in self.outputs(requests, decode, join_at)]

    def outputs(self, requests, decode=True, join_at=None):
        """Each request's output, or None where another rank has it. Request i joins before step `join_at[i]`."""
        jobs = [self.job(str(index), decode=decode, **request) for index, request in enumerate(requests)]
        arrivals = list(zip(join_at or [0] * len(jobs), jobs, strict=True))
        running = self.runner.denoising.jobs
        ids = []
        outputs = {}
        for step in count():
            newcomers = [job for first_step, job in arrivals if first_step == step]
            assert not self.admit(*newcomers).failures
            ids += [job.id for job in newcomers]
            if not ids:
                break
            states = {name: running[name].state for name in ids}
            assert not self.runner.execute(Step(ids)).failures
            finished = [name for name in ids if name not in running]
            ids = [name for name in ids if name in running]
            for name in finished:
                self.latents[int(name.partition("/")[0])] = states[name].latents.float().cpu().numpy()
            done = self.runner.execute(Decode(finished))
            assert not done.failures
            outputs |= done.outputs
        assert all(first_step < step for first_step, _ in arrivals)
        assert self.held.isdisjoint(job.id for job in jobs)
        return [outputs.get(job.id) for job in jobs]

    def one(self, prompt, seed, decode=True, **settings):
        return self.run([dict(settings, prompt=prompt, seed=seed)], decode)[0]
