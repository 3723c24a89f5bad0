"""How much of a bounded queue one customer may fill."""

from impasto.errors import OverloadedError
from impasto.server.customers.customer import Customer


def check_share(customer: Customer, own: int, free: int, limit: str) -> None:
    """Refuses a named customer who holds as much as is still free, so that a flood always leaves room for others.

    One who floods gets half of the queue, and each of two gets a third.
    """
    if customer.name is not None and own and own >= free:
        raise OverloadedError(f"the queue is full for this key: it has its share of {limit}")


def check_limit(customer: Customer, open_requests: int) -> None:
    most = customer.max_open_requests
    if most is not None and open_requests >= most:
        raise OverloadedError(f"this key may have {most} open requests, and has {open_requests} (max_open_requests)")
