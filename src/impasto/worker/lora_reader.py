"""Reads requests' adapters on one rank, beside its lanes. It joins no collective: the engine gathers the answers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from impasto.catalog.lora import Lora, LoraFiles
from impasto.messages import LORA_LANE, Command, Done, FreeLora, ReadLora
from impasto.models.adapters import Adapters, problem_with

_CHUNK_BYTES = 2**22


class LoraReader:
    """Carries out ReadLora and FreeLora. Each read has a thread of its own, so one that hangs holds up no other."""

    def __init__(self, stages: Sequence[Adapters], device: torch.device, warns: bool) -> None:
        """With `warns`, it logs what is odd about an adapter."""
        self._stages = stages
        self._device = device
        self._warns = warns
        self._wanted: dict[int, LoraFiles] = {}  # by the number of the read
        self._changing = threading.Lock()  # held briefly, for `_wanted` and what the stages hold
        self._fitting = threading.Lock()  # held while an adapter goes to the device
        self._denoiser_stream: torch.Stream | None = None
        self._own_stream: torch.Stream | None = None

    def start(self, receive: Callable[[], Command], answer: Callable[[Done], None]) -> None:
        """Serves the engine's commands from now on. Call it on the denoiser's thread."""
        if self._device.type != "cpu":
            self._denoiser_stream = torch.accelerator.current_stream()
            self._own_stream = torch.Stream(self._device)
        threading.Thread(target=self._serve, args=(receive, answer), name="loras", daemon=True).start()

    def clear(self) -> None:
        """Gives up every read, and returns once none is putting anything on the device."""
        with self._changing:
            self._wanted.clear()
        with self._fitting:
            pass

    def _serve(self, receive: Callable[[], Command], answer: Callable[[Done], None]) -> None:
        while True:
            match receive():
                case ReadLora(number, lora):
                    with self._changing:
                        self._wanted[number] = lora.files
                    threading.Thread(target=self._answer, args=(number, lora, answer), name="lora", daemon=True).start()
                case FreeLora(number):
                    self._free(number)

    def _answer(self, number: int, lora: Lora, answer: Callable[[Done], None]) -> None:
        problem = None
        try:
            self._read(number, lora)
        except Exception as error:  # such as a lack of memory, which must not end the replica
            problem = problem_with(error)
        answer(Done(lane=LORA_LANE, read=number, read_error=problem))

    @torch.no_grad()
    def _read(self, number: int, lora: Lora) -> None:
        self._bring_into_memory(number, lora)
        if number not in self._wanted:
            return
        changes = self._stages[0].targets.placed(lora, self._warns)  # once, for all stages
        with self._fitting:
            if number not in self._wanted:
                return
            with self._on_own_stream():
                fitted = [stage.fit(changes) for stage in self._stages]
            with self._changing:
                if number in self._wanted:
                    for stage, own in zip(self._stages, fitted, strict=True):
                        stage.held[lora.files] = own

    def _bring_into_memory(self, number: int, lora: Lora) -> None:
        """Fills the page cache. safetensors would wait for a slow disk with the GIL held, and stop every lane."""
        chunk = bytearray(_CHUNK_BYTES)
        for file in lora.files:
            with file.path.open("rb", buffering=0) as opened:
                while number in self._wanted and opened.readinto(chunk):
                    pass

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Lets copies pass the queued steps, and waits for them, so that any stream may use what they wrote."""
        if self._own_stream is None:
            yield
            return
        torch.accelerator.set_device_index(self._device.index)  # which is each thread's own
        torch.accelerator.set_stream(self._own_stream)
        yield
        self._own_stream.synchronize()

    def _free(self, number: int) -> None:
        with self._changing:
            files = self._wanted.pop(number, None)
            if files is None or files in self._wanted.values():
                return
            if self._own_stream is not None and self._denoiser_stream is not None:
                # The memory returns to the reads' stream, while a step that uses it may still be queued.
                torch.accelerator.set_device_index(self._device.index)
                self._own_stream.wait_stream(self._denoiser_stream)
            for stage in self._stages:
                stage.held.pop(files, None)
