"""Tells the operator which settings were set aside: each time in a metric, and the first time in the log."""

import logging
import threading
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter

from impasto.catalog.set_aside import KnownSettings
from impasto.errors import nearest
from impasto.tracing.summary import is_a_name

logger = logging.getLogger(__name__)

_MOST_LOGGED = 200  # names, which any client can make up
_LONGEST_NAME = 80


class SetAsideTally:
    def __init__(self, registry: CollectorRegistry, own_settings: Iterable[str]) -> None:
        self._own_settings = list(own_settings)
        self._labels = {*KnownSettings.model_fields, *self._own_settings}
        self._counter = Counter(
            "impasto:settings_set_aside", "Accepted, and not applied", ["setting"], registry=registry
        )
        self._counter.labels("other")  # so that the metric exists from the start
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        """Counts the settings of one accepted request."""
        for name in names:
            self._counter.labels(name if name in self._labels else "other").inc()
            # An unescaped & in a form makes a field of the rest of the prompt, which must stay out of the log.
            self._log_once(name[:_LONGEST_NAME] if is_a_name(name) else "")

    def _log_once(self, name: str) -> None:
        with self._lock:
            if name in self._logged or len(self._logged) == _MOST_LOGGED:
                return
            self._logged.add(name)
            is_last = len(self._logged) == _MOST_LOGGED
        what = repr(name) + nearest(name, self._own_settings) if name else "a field with text in place of a name"
        logger.warning("Setting aside %s, now and from here on: it has no effect on such a request", what)
        if is_last:
            logger.warning("%d settings have been set aside; further names are only counted", _MOST_LOGGED)
