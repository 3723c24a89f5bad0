"""Keeps layers in the host's memory, and fetches them just before they run."""

import torch
from torch import nn

from impasto.accel.parking import Parked


class Offload:
    """The device holds the layers of the component that is running; or, `by_layer`, one layer and the next."""

    def __init__(self, device: torch.device, by_layer: bool) -> None:
        self._device, self._by_layer = device, by_layer
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._here: list[Parked] = []

    def add(self, layer: nn.Module, component: list[Parked]) -> None:
        """`component` has its earlier layers, in the order in which they run."""
        position = len(component)
        component.append(Parked(layer.parameters(), self._device))
        component[position].pin()
        layer.register_forward_pre_hook(lambda *_: self._enter(component, position))

    def clear(self) -> None:
        self._hold([])

    def _enter(self, component: list[Parked], position: int) -> None:
        from_here = component[position:] + component[:position]  # after the last layer comes the next step's first
        if self._by_layer or component[position] not in self._here:
            self._hold(from_here[:2] if self._by_layer else from_here)
        component[position].wait()

    def _hold(self, wanted: list[Parked]) -> None:
        for layer in self._here:
            if layer not in wanted:
                layer.release()
        self._here = wanted
        try:
            for layer in wanted:
                layer.fetch(self._stream)
        except torch.OutOfMemoryError:
            self.clear()
            raise
