"""The one way from an engine's output to the bytes of a file: through the filters, and with how it was made."""

from impasto.delivery.delivery import Delivery
from impasto.delivery.origin import Origin
from impasto.filters import Context

__all__ = ["Context", "Delivery", "Origin"]
