"""Adds, removes, pins and lists an engine's adapters. Its methods may be called from any thread."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypedDict

from impasto.catalog.lora import Lora, LoraFiles, Loras
from impasto.catalog.lora_choices import LoraChoice
from impasto.catalog.lora_library import LoraLibrary, NamedLora
from impasto.engine.driver import Driver
from impasto.engine.sleep import ASLEEP
from impasto.errors import UnavailableError
from impasto.promise import promise, resolved
from impasto.request import Result


class LoraCard(TypedDict):
    """One adapter, as a client may know of it. It holds no path."""

    id: str
    object: Literal["lora"]
    source: Literal["named", "directory", "merged"]
    loaded: bool
    pinned: bool
    scale: float | None  # of a merged one


class LoraManager:
    """Keeps the library's names and the workers' adapters in step. Both change only under the driver's lock."""

    def __init__(self, library: LoraLibrary, merged: Loras, driver: Driver, refusal: Callable[[], str | None]) -> None:
        """`refusal` says why the engine takes no more work, if so."""
        self._library = library
        self._merged = merged
        self._driver = driver
        self._loading = driver.dispatcher.loras
        self._refusal = refusal
        self._update_pins()

    def ids(self) -> list[int]:
        with self._driver.lock:
            return sorted(self._library.named)

    def add(self, number: int, choice: LoraChoice) -> Future[bool]:
        """True once the workers hold the adapter; False if the id is taken. It reads the file's header."""
        if number in self.ids():
            return resolved(False)
        named = NamedLora(choice.name or choice.asked, choice.asked, self._library.find(choice), "added")

        def register() -> bool:
            if is_new := number not in self._library.named:
                self._library.put(number, named)
            return is_new

        return self._after_loading(named.lora, register)

    def pin(self, number: int) -> Future[bool]:
        """True once the workers hold the adapter for good, or will when they wake; False if the id is unknown."""
        if (named := self._library.named.get(number)) is None:
            return resolved(False)
        lora = self._library.latest(named) if named.origin == "module" else named.lora

        def keep() -> bool:
            if is_known := number in self._library.named:
                self._library.put(number, replace(named, lora=lora, is_pinned=True))
                self._update_pins()
            return is_known

        with self._driver.lock:
            return resolved(keep()) if self._driver.dispatcher.sleep.is_on else self._after_loading(lora, keep)

    def remove(self, number: int) -> bool:
        """Forgets the adapter. The workers free it once its requests have ended."""
        with self._driver.lock:
            if (named := self._library.named.get(number)) is None:
                return False
            self._library.remove(number)
            self._update_pins()
            if all(other.lora.files != named.lora.files for other in self._library.named.values()):
                self._loading.remove(named.lora)
        self._driver.wake()
        return True

    def note_used(self, loras: Loras, ticket: Future[Result]) -> None:
        """Takes up the ids of a request that has succeeded, as vLLM does, so that they can be pinned or removed."""
        if not loras or ticket.cancelled() or ticket.exception():
            return
        with self._driver.lock:
            for lora in loras:
                known = self._library.named.get(lora.caller_id or 0)
                is_free = known is None or (known.origin == "used" and not known.is_pinned)
                if lora.caller_id and is_free and not self._loading.is_removed(lora):
                    self._library.put(lora.caller_id, NamedLora(lora.name, lora.name, lora, "used"))

    def cards(self) -> list[LoraCard]:
        """Every adapter that a request could name, and then the merged ones. It walks the folder."""
        with self._driver.lock:
            loaded: set[LoraFiles] = self._loading.loaded
            pinned = set(self._loading.pinned)

        def card(name: str, lora: Lora, source: Literal["named", "directory"]) -> LoraCard:
            is_loaded = lora.files in loaded
            is_pinned = lora.files in pinned
            return LoraCard(id=name, object="lora", source=source, loaded=is_loaded, pinned=is_pinned, scale=None)

        library = self._library
        named = {each.name: card(each.name, library.latest(each), "named") for each in library.named.values()}
        in_folder = [card(name, lora, "directory") for name, lora in library.in_folder() if name not in named]
        return [*named.values(), *in_folder, *map(_merged_card, self._merged)]

    def _after_loading(self, lora: Lora, finish: Callable[[], bool]) -> Future[bool]:
        """The result of `finish`, which the engine's thread calls as soon as every group holds the adapter."""
        answer: Future[bool] = promise()

        def on_loaded(loaded: Future[None]) -> None:
            if error := loaded.exception():
                answer.set_exception(error)
            else:
                answer.set_result(finish())

        with self._driver.lock:
            if refusal := self._refusal() or (ASLEEP if self._driver.dispatcher.sleep.is_on else None):
                raise UnavailableError(refusal)
            self._loading.load(lora).add_done_callback(on_loaded)
        self._driver.wake()
        return answer

    def _update_pins(self) -> None:
        self._loading.pin(named.lora for named in self._library.named.values() if named.is_pinned)


def _merged_card(lora: Lora) -> LoraCard:
    name = Path(lora.name).name.removesuffix(".safetensors")
    return LoraCard(id=name, object="lora", source="merged", loaded=True, pinned=True, scale=lora.scale)
