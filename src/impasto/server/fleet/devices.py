"""Which model has which devices, where several have been given the same ones. It does no I/O."""

Devices = frozenset[int]


class SharedDevices:
    """Grants models their devices, all or none, in the order in which they ask. So none that waits is starved."""

    def __init__(self) -> None:
        self._users: dict[str, Devices] = {}
        self._holders: set[str] = set()
        self._waiting: list[str] = []

    def join(self, name: str, devices: Devices) -> None:
        self._users[name] = devices

    def leave(self, name: str) -> None:
        self.give_back(name)
        self._users.pop(name, None)

    def ask(self, name: str) -> None:
        if name not in self._holders and name not in self._waiting:
            self._waiting.append(name)
            self._grant()

    def give_back(self, name: str) -> None:
        """Ends a model's hold on its devices, or its wait for them."""
        self._holders.discard(name)
        self._waiting = [other for other in self._waiting if other != name]
        self._grant()

    def holds(self, name: str) -> bool:
        return name in self._holders

    def neighbours(self, name: str) -> list[str]:
        """The models with which it shares a device."""
        own = self._users[name]
        return [other for other, devices in self._users.items() if other != name and devices & own]

    def keeps_waiting(self, name: str) -> bool:
        """Whether another model waits for a device of this one's."""
        return any(other in self._waiting for other in self.neighbours(name))

    def _grant(self) -> None:
        ahead = set(self._holders)
        for name in list(self._waiting):
            if ahead.isdisjoint(self.neighbours(name)):
                self._waiting.remove(name)
                self._holders.add(name)
            ahead.add(name)
