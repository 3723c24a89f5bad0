"""Whoever holds a key, and what that allows."""

from collections.abc import Collection
from dataclasses import dataclass

from starlette.types import Scope


@dataclass(frozen=True)
class Customer:
    name: str | None
    is_admin: bool = False
    max_open_requests: int | None = None

    @property
    def visible_jobs(self) -> Collection[str | None] | None:
        """The customers whose video jobs it may see, or None for all. A job that was made with no name has None."""
        if self.name is None:
            return None
        return (self.name, None) if self.is_admin else (self.name,)


OPERATOR = Customer(None, is_admin=True)  # with an --api-key, or on a server that has no keys


def customer_of(scope: Scope) -> Customer:
    """The customer whom `KeyCheck` has found for a request."""
    return scope.get("state", {}).get("customer", OPERATOR)
