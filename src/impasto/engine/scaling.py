"""How many replicas there should be."""

from collections.abc import Collection
from math import inf

from impasto.config.engine import EngineConfig
from impasto.engine.replica import Replica
from impasto.errors import RequestError


class Scaler:
    """With `min_replicas`, it adds a replica when a request has waited too long, and removes one that stays spare."""

    def __init__(self, config: EngineConfig) -> None:
        self.wanted = config.num_replicas
        self.deadline = inf
        self._config = config
        self._least = config.min_replicas or 1
        self._steady_since = inf  # when the last change was complete
        self._spare_since = inf  # since when some replica has been idle

    def resize(self, count: int) -> None:
        if not self._least <= count <= self._config.most_replicas:
            raise RequestError(
                f"the replica count must be from {self._least} to {self._config.most_replicas} (got {count});"
                " min_replicas and max_replicas set the range"
            )
        self.wanted = count
        self._steady_since = self._spare_since = self.deadline = inf

    def update(self, replicas: Collection[Replica], waiting_since: float, now: float) -> None:
        """Adds or removes a replica if one is due. A change is judged only by what happens after it is complete."""
        if self._config.min_replicas is None:
            return
        steady = len(replicas) == self.wanted and all(each.state == "ready" or each.is_hopeless for each in replicas)
        spare = any(replica.is_spare for replica in replicas)
        self._steady_since = min(self._steady_since, now) if steady else inf
        self._spare_since = min(self._spare_since, now) if spare else inf
        grow_at = shrink_at = inf
        if self.wanted < self._config.most_replicas:
            grow_at = max(waiting_since, self._steady_since) + self._config.scale_up_delay
        if self.wanted > self._least:
            shrink_at = self._spare_since + self._config.scale_down_delay
        self.deadline = min(grow_at, shrink_at)
        if self.deadline <= now:
            self.resize(self.wanted + (1 if grow_at <= now else -1))
            self.deadline = now  # to be asked again once the change has begun
