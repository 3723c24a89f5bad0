"""The couriers of one model's video jobs."""

import asyncio
import logging
import time

from impasto.errors import StorageError
from impasto.server.job_store import JobStore
from impasto.server.outbound.courier import Courier
from impasto.server.outbound.destinations import Destinations, store_pause
from impasto.server.outputs.backend import OutputStoreError
from impasto.server.outputs.job_copies import JobCopies
from impasto.server.stored_jobs.outbox import OUTPUT_STORE, Delivery
from impasto.server.stored_jobs.store_thread import StoreThread

logger = logging.getLogger(__name__)


class JobDeliveries:
    """Its methods run on the server's event loop."""

    def __init__(self, destinations: Destinations, store: JobStore, thread: StoreThread) -> None:
        if list(store.destinations) != destinations.names:
            raise ValueError("the JobStore must be opened with the names of these destinations")
        self._destinations = destinations
        self._outbox = store.outbox
        self._thread = thread
        self._announcers = [
            Courier(each.destination, each.deliver, store.outbox, thread) for each in destinations.webhooks
        ]
        self._couriers = list(self._announcers)
        self.copies: JobCopies | None = None
        if destinations.store:
            self.copies = JobCopies(destinations.store, store, thread)
            self._couriers.append(Courier(OUTPUT_STORE, self._update_copy, store.outbox, thread))

    def wake(self) -> None:
        for courier in self._couriers:
            courier.wake()

    async def run(self) -> None:
        """Delivers until it is cancelled."""
        await self._resume()
        self._destinations.couriers.update(self._couriers)
        try:
            async with asyncio.TaskGroup() as group:
                for courier in self._couriers:
                    group.create_task(courier.run() if courier in self._announcers else courier.run(self._announce))
        finally:
            self._destinations.couriers.difference_update(self._couriers)

    def _announce(self) -> None:
        """An event waits for the first try at its job's copy, so that any server can answer the receiver."""
        for courier in self._announcers:
            courier.wake()

    async def _resume(self) -> None:
        while True:
            try:
                dropped = await self._thread.call(self._outbox.resume, self._destinations.names)
                break
            except StorageError:  # which the keeper reports
                await asyncio.sleep(1)
        if dropped:
            logger.warning("Dropped %d events for a webhook that is no longer given", dropped)

    async def _update_copy(self, delivery: Delivery) -> float | None:
        assert self.copies is not None
        try:
            await self.copies.update(delivery.job_id)
            return None
        except OutputStoreError:  # which the store has logged
            pass
        except StorageError as error:
            logger.warning("%s cannot be copied to the output store yet: %s", delivery.job_id, error)
        return time.time() + store_pause(delivery.tries)
