"""`Omni` and `AsyncOmni`: the engine, for scripts."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import Future, as_completed
from functools import partial
from typing import Any, Self

from impasto.api.outputs import OmniRequestOutput, build_output
from impasto.api.params import (
    SLOW_TO_READ,
    LoRARequest,
    OmniDiffusionSamplingParams,
    build_request,
    gather_options,
    lora_fields,
)
from impasto.api.progress import StepBar
from impasto.catalog.lora_choices import lora_choice
from impasto.engine.engine import Engine, Prepared
from impasto.engine.ledger import Progress, Ticket
from impasto.engine.profiles import Traces
from impasto.engine.sleep import ASLEEP
from impasto.errors import RequestError, UnavailableError
from impasto.plan.launch import planned_config
from impasto.request import Request, Result


def _check_stages(stages: list[int] | None) -> None:
    if stages is not None and (not isinstance(stages, list | tuple) or any(stage != 0 for stage in stages)):
        raise RequestError(f"stages may list only 0, the only stage (got {stages!r:.60})", param="stages")


class _Face:
    num_stages = 1

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """Returns when the model is loaded and warm."""
        self._engine = Engine(planned_config(model=model, **settings), any_lora_path=True)
        self._close = weakref.finalize(self, self._engine.close)
        self._open: dict[Future[Result], str] = {}  # with the id that the caller knows, which need not be unique
        try:
            self._engine.started.result()
        except BaseException:
            self.close()
            raise

    @property
    def default_sampling_params_list(self) -> list[OmniDiffusionSamplingParams]:
        return [OmniDiffusionSamplingParams()]

    def close(self) -> None:
        self._close()

    shutdown = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _track(self, ticket: Ticket, request_id: str) -> str:
        self._open[ticket] = request_id
        ticket.add_done_callback(self._open.pop)
        return request_id

    def _abort(self, request_ids: str | Iterable[str]) -> None:
        wanted = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        for ticket, request_id in self._open.copy().items():
            if request_id in wanted:
                ticket.cancel()

    def _request(self, prompt: Any, options: dict[str, Any]) -> Request:
        return build_request(prompt, options, self._engine.model.family.settings)

    def _submit(self, request: Request | Prepared, on_progress: Progress | None = None) -> Ticket:
        if self._engine.asleep:
            raise UnavailableError(ASLEEP)
        return self._engine.submit(request, on_progress, patient=True)

    def _add_lora(self, lora_request: LoRARequest) -> Future[bool]:
        choice = lora_choice(lora_fields(lora_request), "lora_request")
        if choice.int_id is None or choice.int_id < 1:
            raise RequestError(
                "add_lora needs a lora_int_id above 0, such as stable_lora_int_id(path)", param="lora_request"
            )
        return self._engine.loras.add(choice.int_id, choice)

    def _check_health(self) -> None:
        if trouble := self._engine.trouble():
            raise UnavailableError(trouble)


class Omni(_Face):
    """Blocking. Several threads may call `generate` at once, and their requests share steps."""

    def generate(
        self,
        prompts: Any = None,
        sampling_params_list: Any = None,
        *,
        py_generator: bool = False,
        use_tqdm: bool = True,
        prompt: Any = None,
        **settings: Any,
    ) -> Any:
        """One output for each prompt: a list in the prompts' order, or with `py_generator`, each as it finishes."""
        if (prompts is None) == (prompt is None):
            raise RequestError("give one prompt or a list of them, either first or as prompt=", param="prompt")
        given = prompt if prompts is None else prompts
        batch = list(given) if isinstance(given, list | tuple) else [given]
        outputs = self._run(batch, gather_options(sampling_params_list, settings), use_tqdm)
        if py_generator:
            return (output for _, output in outputs)
        return [output for _, output in sorted(outputs, key=lambda pair: pair[0])]

    def abort(self, request_ids: str | Iterable[str]) -> None:
        self._abort(request_ids)

    def check_health(self) -> None:
        self._check_health()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Returns once the workers have loaded the adapter, and raises if they cannot. False if its id is taken."""
        return self._add_lora(lora_request).result()

    def remove_lora(self, adapter_id: int) -> bool:
        """Frees the adapter once its requests have ended. False if the id is unknown."""
        return self._engine.loras.remove(adapter_id)

    def list_loras(self) -> list[int]:
        """The ids of the adapters that have been added or used, and not removed."""
        return self._engine.loras.ids()

    def pin_lora(self, adapter_id: int) -> bool:
        """Keeps the adapter on the devices until it is removed. False if the id is unknown."""
        return self._engine.loras.pin(adapter_id).result()

    def sleep(self, stage_ids: list[int] | None = None, level: int = 1) -> None:
        """Moves the weights to the host's memory, at either level."""
        self._engine.set_asleep(True).result()

    def wake_up(self, stage_ids: list[int] | None = None) -> None:
        self._engine.set_asleep(False).result()

    def start_profile(self, profile_prefix: str | None = None, stages: list[int] | None = None) -> list[None]:
        """Returns once every worker records. As in vLLM-Omni, the list has an item for each stage."""
        _check_stages(stages)
        self._engine.start_profile(profile_prefix).result()
        return [None]

    def stop_profile(self, stages: list[int] | None = None) -> list[Traces]:
        """Returns once every rank's trace is written. The list's one item has their paths."""
        _check_stages(stages)
        return [self._engine.stop_profile().result()]

    def _run(self, prompts: list[Any], options: dict[str, Any], show: bool) -> Iterator[tuple[int, OmniRequestOutput]]:
        tickets: dict[Future[Result], tuple[int, str]] = {}
        try:
            with StepBar(show) as bar:
                for index, prompt in enumerate(prompts):
                    ticket = self._submit(self._request(prompt, options), partial(bar.update, index))
                    tickets[ticket] = index, self._track(ticket, f"{index}_{ticket.id}")
                for finished in as_completed(tickets):
                    index, request_id = tickets[finished]
                    if not finished.cancelled():
                        yield (
                            index,
                            build_output(request_id, prompts[index], finished.result(), options.get("output_type")),
                        )
        finally:
            for leftover in tickets:  # after an error, a Ctrl-C or an abandoned generator
                leftover.cancel()


class AsyncOmni(_Face):
    async def generate(
        self,
        prompt: Any,
        sampling_params: Any = None,
        request_id: str = "",
        *,
        sampling_params_list: Any = None,
        output_modalities: list[str] | None = None,
        priority: int = 0,
        **settings: Any,
    ) -> AsyncIterator[OmniRequestOutput]:
        """Yields the one output, or nothing if it is aborted. Cancelling the task stops the work."""
        if isinstance(prompt, list | tuple):
            raise RequestError(
                "AsyncOmni.generate takes one prompt; call it once for each, and they will share steps", param="prompt"
            )
        if isinstance(sampling_params, str):  # older scripts put the id second
            request_id, sampling_params = sampling_params, request_id or None
        options = gather_options(sampling_params or sampling_params_list, settings | {"priority": priority or None})
        if isinstance(prompt, str) and options.keys().isdisjoint(SLOW_TO_READ):
            ticket = self._submit(self._request(prompt, options))
        else:  # decoding and scaling pictures, or finding adapters, would hold up the caller's event loop
            ticket = self._submit(await asyncio.to_thread(lambda: self._engine.prepare(self._request(prompt, options))))
        request_id = self._track(ticket, request_id or ticket.id)
        try:
            await asyncio.wait([answer := asyncio.wrap_future(ticket)])
        finally:
            ticket.cancel()
        if not answer.cancelled():
            yield build_output(request_id, prompt, answer.result(), options.get("output_type"))

    async def abort(self, request_ids: str | Iterable[str]) -> None:
        self._abort(request_ids)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.wrap_future(await asyncio.to_thread(self._add_lora, lora_request))

    async def remove_lora(self, adapter_id: int) -> bool:
        return self._engine.loras.remove(adapter_id)

    async def list_loras(self) -> list[int]:
        return self._engine.loras.ids()

    async def pin_lora(self, adapter_id: int) -> bool:
        return await asyncio.wrap_future(await asyncio.to_thread(self._engine.loras.pin, adapter_id))

    async def sleep(self, stage_ids: list[int] | None = None, level: int = 1) -> None:
        await asyncio.wrap_future(self._engine.set_asleep(True))

    async def wake_up(self, stage_ids: list[int] | None = None) -> None:
        await asyncio.wrap_future(self._engine.set_asleep(False))

    async def start_profile(self, profile_prefix: str | None = None, stages: list[int] | None = None) -> list[None]:
        _check_stages(stages)
        await asyncio.wrap_future(self._engine.start_profile(profile_prefix))
        return [None]

    async def stop_profile(self, stages: list[int] | None = None) -> list[Traces]:
        _check_stages(stages)
        return [await asyncio.wrap_future(self._engine.stop_profile())]

    async def check_health(self) -> None:
        self._check_health()
