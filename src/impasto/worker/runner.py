"""Carries out the engine's commands on one rank, each with its stage's runner. It decides nothing by itself."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from impasto.accel.graphs import Graphs
from impasto.accel.parking import Parked, held_bytes
from impasto.config.stages import Stage
from impasto.config.step_cache import StepCacheConfig
from impasto.messages import (
    Admit,
    Assist,
    Command,
    Decode,
    Done,
    Drop,
    Encode,
    Preview,
    Save,
    Sleep,
    StartProfile,
    Step,
    StopProfile,
    Synchronize,
    Team,
    Wake,
)
from impasto.models.family import Denoised, Encoded
from impasto.models.loaded_family import Family
from impasto.parallel.group import Group
from impasto.parallel.mesh import Mesh
from impasto.weights.packed import Packed
from impasto.worker.decoding import DecoderRunner
from impasto.worker.denoising import DenoiserRunner
from impasto.worker.device import peak_memory_mb, return_freed_memory, synchronize
from impasto.worker.encoding import EncoderRunner
from impasto.worker.lora_reader import LoraReader
from impasto.worker.mailbox import Mailbox
from impasto.worker.profiler import Profiler
from impasto.worker.team import Membership, Teams


class Runner:
    """The stages that one rank holds. Commands of different stages may run at once, on different threads."""

    # Each is there only if the rank holds that stage. The engine sends no command for any other.
    encoding: EncoderRunner
    denoising: DenoiserRunner
    decoding: DecoderRunner

    def __init__(
        self, family: Family, meshes: Mapping[Stage, Mesh], ranks: Group, step_cache: StepCacheConfig | None = None
    ) -> None:
        """`ranks` are all those of the replica, whatever share of them each stage's mesh has."""
        self.family = family
        self.ranks = ranks
        self.stages = frozenset(meshes)
        self.teams: Teams | None = None  # for an elastic replica
        self.encoded = Mailbox[Encoded](family.device, Stage.DENOISE in meshes, ranks.index == 0)
        self.denoised = Mailbox[Denoised](family.device, Stage.DECODE in meshes, ranks.index == 0)
        if family.encoder is not None:
            self.encoding = EncoderRunner(family.encoder, meshes[Stage.ENCODE], self.encoded)
        if family.denoiser is not None:
            mesh = meshes[Stage.DENOISE]
            self.denoising = DenoiserRunner(family.denoiser, mesh, self.encoded, self.denoised, step_cache)
        if family.decoder is not None:
            self.decoding = DecoderRunner(family.decoder, meshes[Stage.DECODE], ranks, self.denoised)
        adapters = [each.adapters for each in (family.denoiser, family.encoder) if each is not None]
        self.loras = LoraReader(adapters, family.device, warns=ranks.index == 0 and family.denoiser is not None)
        self._profiler = Profiler(family.device, ranks.index, lambda job_id: self.denoising.jobs[job_id].course)
        self._fallbacks: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._parked: Parked | None = None
        has_packed_weights = any(isinstance(module, Packed) for module in family.modules())
        self._widens_on_host = has_packed_weights and family.device.type == "cpu"

    def execute(self, command: Command) -> Done:
        if isinstance(command, StartProfile | StopProfile):
            return self._profiler.execute(command)
        with self._profiler.marking(command):
            done = self._execute(command)
        if self._widens_on_host:  # each widened matrix leaves a hole in the heap, and the holes add up to gigabytes
            return_freed_memory()
        return replace(done, peak_memory_mb=peak_memory_mb(self.family.device), fallbacks=self._all_fallbacks())

    def weight_bytes(self) -> int:
        """The bytes of weights that this rank holds between steps."""
        return held_bytes(self.family.parameters())

    @torch.no_grad()
    def _execute(self, command: Command) -> Done:
        done = Done()
        match command:
            case Encode(jobs):
                self.encoding.encode(jobs, done)
            case Admit(ids, handoffs):
                self.denoising.admit(ids, handoffs, done)
            case Step(ids, team):
                with self._leading(team) as membership:
                    self.denoising.step(ids, membership, done)
            case Decode(ids, team, handoffs):
                with self._leading(team) as membership:
                    self.decoding.decode(ids, handoffs, membership, done)
            case Preview(ids, handoffs):
                self.decoding.preview(ids, handoffs, done)
            case Assist(team):
                self._assist(self._join(team))
            case Save(ids, leave):
                self.denoising.save(ids, done)
                if leave:
                    self._drop(ids)
            case Drop(ids):
                self._drop(ids)
            case Sleep():
                self._sleep()
            case Wake():
                self._wake()
            case Synchronize():
                synchronize(self.family.device)
        return done

    def _all_fallbacks(self) -> dict[str, int]:
        with self._counting:
            self._fallbacks.update(self.family.compiler.fallbacks.take())
            return dict(self._fallbacks)

    def _drop(self, ids: list[str]) -> None:
        for job_id in ids:
            self.encoded.discard(job_id)
            self.denoised.discard(job_id)
            if Stage.DENOISE in self.stages:
                self.denoising.jobs.pop(job_id, None)

    def _join(self, team: Team) -> Membership:
        assert self.teams is not None
        return self.teams.join(team)

    @contextmanager
    def _leading(self, team: Team | None) -> Iterator[Membership | None]:
        """Joins the team for one command, and then dismisses the helpers."""
        if team is None:
            yield None
            return
        membership = self._join(team)
        yield membership
        membership.send(None)

    def _assist(self, team: Membership) -> None:
        while (work := team.receive()) is not None:
            if isinstance(work, tuple):
                self.decoding.decode_with(team, *work)
            else:
                self.denoising.assist(work, team)
        self.denoising.stay_one_step_ahead()

    def _sleep(self) -> None:
        synchronize(self.family.device)  # a queued step still needs what is about to be freed
        self.loras.clear()
        self.family.release()
        if Stage.DENOISE in self.stages and isinstance(self.denoising.forward, Graphs):
            self.denoising.forward.clear()
        self._parked = Parked(self.family.parameters(), self.family.device)
        if self.family.device.type != "cpu":
            torch.accelerator.empty_cache()

    def _wake(self) -> None:
        if self._parked:
            self._parked.fetch()
            synchronize(self.family.device)  # the other lanes' streams would not wait for the copy
            self._parked = None
