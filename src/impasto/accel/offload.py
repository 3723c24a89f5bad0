"""Keeps layers in the host's memory, and fetches them just before they run."""

import threading
from pathlib import Path

import torch
from torch import nn

from impasto.accel.parking import Parked


class Offload:
    """Moves layers to the device as they are needed.

    The device holds the layers of the component that is running; or, `by_layer`, one layer and the next.
    Fetching one layer frees others, so threads must take turns. One that comes out of turn gets an error.
    """

    def __init__(self, device: torch.device, by_layer: bool, shared_folder: Path | None = None) -> None:
        """Workers that give the same `shared_folder` keep one host copy between them of each identical layer."""
        self._shared_folder = shared_folder
        self._device = device
        self._by_layer = by_layer
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._resident: list[Parked] = []
        self._lock = threading.Lock()
        self._running: int | None = None  # the thread that is inside a layer

    def add(self, layer: nn.Module, component: list[Parked]) -> None:
        """Offloads a layer and appends it to `component`, which lists layers in the order in which they run."""
        position = len(component)
        component.append(Parked(layer.parameters(), self._device, self._shared_folder))
        component[position].pin()
        layer.register_forward_pre_hook(lambda *_: self._enter(component, position))
        layer.register_forward_hook(lambda *_: self._end_turn(), always_call=True)

    def clear(self) -> None:
        """Takes every layer off the device."""
        self._begin_turn()
        try:
            self._hold([])
        finally:
            self._end_turn()

    def _begin_turn(self) -> None:
        """Raises if another thread is inside a layer. To wait for it could leave ranks waiting for each other."""
        with self._lock:
            if self._running not in (None, threading.get_ident()):
                raise RuntimeError("offloaded layers cannot run on two threads at once")
            self._running = threading.get_ident()

    def _end_turn(self) -> None:
        if self._running == threading.get_ident():
            self._running = None

    def _enter(self, component: list[Parked], position: int) -> None:
        self._begin_turn()
        from_here = component[position:] + component[:position]  # after the last layer comes the next step's first
        if self._by_layer or component[position] not in self._resident:
            self._hold(from_here[:2] if self._by_layer else from_here)
        component[position].wait()

    def _hold(self, wanted: list[Parked]) -> None:
        """Makes these the only layers on the device."""
        for layer in self._resident:
            if layer not in wanted:
                layer.release()
        self._resident = wanted
        try:
            for layer in wanted:
                layer.fetch(self._stream)
        except torch.OutOfMemoryError:
            self._hold([])
            raise
