"""Faults in real workers, for the tests and the chaos benchmark.

    faults = Faults(folder)
    Omni(model, env=faults.env)                 # or give `impasto serve` the environment os.environ | faults.env
    faults.arm("oom", "a cat", rank=1, at=2)    # rank 1 runs out of memory in step 2 of any prompt with "a cat" in it
    faults.arm("exit", times=1)                 # the next step of any request ends one worker
    faults.clear()

Kinds: "raise", "oom", "crowded" (out of memory only in a batch of several), "nan", "hang", "stop" (SIGSTOP), "exit",
"kill" (SIGKILL, as from outside) and "wait" (until the faults are cleared).
`at` is a request's step from 1, "encode" or "decode"; None is any step. Two places have no prompt: the worker's
"start", and "write", inside a text encoder's rewriting.
A fault strikes `times` times, or for ever. Faults are files that the workers read before each step, so a prompt, and
with it the picture, is the same with and without them. The workers import a copy of this file as `sitecustomize`.
"""

import importlib.abc
import importlib.machinery
import json
import os
import shutil
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path


class Faults:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(__file__, self.folder / "sitecustomize.py")
        self.env = {"PYTHONPATH": os.pathsep.join([str(self.folder), *filter(None, sys.path)])}

    def arm(self, kind, prompt="", rank=None, at=None, times=None):
        """The fault's file, whose removal clears that fault alone."""
        fault = dict(kind=kind, prompt=prompt, rank=rank, at=at, lasting=times is None)
        for _ in range(times or 1):
            draft = self.folder / uuid.uuid4().hex
            draft.write_text(json.dumps(fault))
            file = draft.rename(draft.with_suffix(".fault"))
        return file

    @property
    def armed(self):
        """How many have yet to strike, with the lasting ones."""
        return len(list(self.folder.glob("*.fault")))

    def clear(self):
        for file in self.folder.glob("*.fault"):
            file.unlink(missing_ok=True)


def _strike(rank, at, prompt="", state=None, batch=1):
    import torch

    for file in Path(__file__).parent.glob("*.fault"):
        with suppress(FileNotFoundError):  # another worker took it
            fault = json.loads(file.read_text())
            now = isinstance(at, int) if fault["at"] is None else fault["at"] == at
            if not now or fault["prompt"] not in prompt or fault["rank"] not in (None, rank):
                continue
            if fault["kind"] == "crowded" and batch == 1:
                continue
            if not fault["lasting"]:
                file.unlink()
            match fault["kind"]:
                case "oom" | "crowded":
                    raise torch.OutOfMemoryError("out of memory (injected)")
                case "nan":
                    state.latents.fill_(float("nan"))
                case "hang":
                    threading.Event().wait()
                case "wait":
                    while file.exists():
                        time.sleep(0.02)
                case "stop":
                    os.kill(os.getpid(), signal.SIGSTOP)
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "exit":
                    os._exit(3)
                case _:
                    raise RuntimeError("an injected fault")


def _infect(module):
    """Wraps the methods of the runner's module. A pool's worker counts as rank 0."""
    from impasto.models.qwen_vl import QwenVl

    steps = Counter()
    here = {}
    init = module.Runner.__init__
    execute = module.Runner.execute
    admit = module.DenoiserRunner.admit
    predict = module.DenoiserRunner.predict
    write = QwenVl.write
    finish = module.DecoderRunner._finish

    def faulty_init(self, *arguments):
        init(self, *arguments)
        here["rank"] = self.ranks.index
        _strike(here["rank"], "start")

    def faulty_execute(self, command):
        for job in getattr(command, "jobs", ()):
            if not job.id.startswith("warm-up"):
                _strike(here["rank"], "encode", job.settings.prompt)
        if type(command).__name__ == "Step":
            steps.update(command.ids)
        return execute(self, command)

    def faulty_admit(self, ids, *arguments):
        for job_id in ids:
            del steps[job_id]
        return admit(self, ids, *arguments)

    def faulty_predict(self, states):
        for job_id, running in self.jobs.items():
            if not job_id.startswith("warm-up") and any(running.state is each for each in states):
                _strike(here["rank"], steps[job_id], running.job.settings.prompt, running.state, len(states))
        return predict(self, states)

    def faulty_finish(self, job_id, job, denoised, *arguments):
        if not job_id.startswith("warm-up"):
            _strike(here["rank"], "decode", job.settings.prompt, denoised)
        return finish(self, job_id, job, denoised, *arguments)

    def faulty_write(self, *arguments):
        _strike(here["rank"], "write")
        return write(self, *arguments)

    QwenVl.write = faulty_write
    module.Runner.__init__ = faulty_init
    module.Runner.execute = faulty_execute
    module.DenoiserRunner.admit = faulty_admit
    module.DenoiserRunner.predict = faulty_predict
    module.DecoderRunner._finish = faulty_finish


class _RunnerFinder(importlib.abc.MetaPathFinder):
    """Waits for the runner's import, so that a process that is no worker pays nothing."""

    def find_spec(self, name, path, target=None):
        if name != "impasto.worker.runner":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), _infect(module))
        return spec


if __name__ == "sitecustomize":
    if imported := sys.modules.get("impasto.worker.runner"):  # in a forked worker
        _infect(imported)
    else:
        sys.meta_path.insert(0, _RunnerFinder())
