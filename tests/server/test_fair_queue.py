"""The two pieces of a fleet that only decide: the customers' fair queue, and who has which devices."""

from hypothesis import given
from hypothesis import strategies as st

from impasto.server.customers.fair_queue import FairQueue, Place
from impasto.server.fleet.devices import SharedDevices


class Engine:
    """One replica behind the queue, which does a unit of work at a time for the lowest priority."""

    def __init__(self):
        self.queue = FairQueue()
        self.work = {}
        self.priorities = {}
        self.finished = {}
        self.now = 0

    def send(self, customer, work, priority=0):
        place = Place(customer, priority)
        self.work[place] = work
        self.queue.add(place)
        return place

    def tick(self):
        for place in self.queue.release(1):
            self.priorities[place] = self.queue.charge(place, self.work[place])
        self.now += 1
        place = min(self.priorities, key=self.priorities.get)
        self.queue.note_started(place)
        self.work[place] -= 1
        place.share_done = 1 - self.work[place] / place.work
        if not self.work[place]:
            del self.priorities[place]
            self.queue.remove(place)
            self.finished[place] = self.now

    def finish(self, place):
        while place not in self.finished:
            self.tick()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 40), st.integers(0, 200))
def test_floods_of_any_size_delay_a_request_by_no_more_than_their_shares(sizes, own, head_start):
    engine = Engine()
    for customer, size in enumerate(sizes):
        for _ in range(400 // size + 1):
            engine.send(str(customer), size, priority=-1000)
    for _ in range(head_start):
        engine.tick()
    engine.finish(place := engine.send("quiet", own, priority=1000))
    assert engine.finished[place] - head_start <= (len(sizes) + 1) * own


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 300))
def test_two_backlogs_get_equal_work_however_long_one_was_alone(first, second, alone):
    engine = Engine()
    early = [engine.send("early", first) for _ in range(1000 // first)]
    for _ in range(alone):
        engine.tick()
    left = sum(map(engine.work.get, early))
    for _ in range(1000 // second):
        engine.send("late", second)
    for _ in range(600):
        engine.tick()
    assert abs(left - sum(map(engine.work.get, early)) - 300) <= first + second


def test_work_that_is_cancelled_is_not_held_against_its_customer():
    engine = Engine()
    for _ in range(100):
        engine.send("flood", 5)
    huge = engine.send("quiet", 10_000)
    engine.tick()
    del engine.priorities[huge]
    engine.queue.remove(huge)
    engine.finish(small := engine.send("quiet", 5))
    assert engine.finished[small] <= 10


def test_priority_orders_a_customers_own_requests_and_one_that_leaves_frees_its_place():
    queue = FairQueue()
    usual, gone, later, urgent = Place("a"), Place("a"), Place("a"), Place("a", priority=-1)
    for place in (usual, gone, later, urgent):
        queue.add(place)
    queue.remove(gone)
    assert (queue.release(1), queue.release(1), queue.waiting) == ([urgent], [], 2)
    queue.remove(urgent)
    assert queue.release(2) == [usual, later]


@given(st.lists(st.frozensets(st.integers(0, 3), min_size=1), min_size=1, max_size=5), st.randoms())
def test_no_device_has_two_holders_and_a_model_waits_for_each_other_at_most_once(layouts, random):
    devices = SharedDevices()
    passed_by = {str(index): [] for index in range(len(layouts))}
    for name, own in zip(passed_by, layouts, strict=True):
        devices.join(name, own)
        devices.ask(name)
    for _ in range(40):
        holders = [name for name in passed_by if devices.holds(name)]
        held = [device for name in holders for device in layouts[int(name)]]
        assert len(held) == len(set(held))
        done = random.choice(holders)
        passed_by[done].clear()
        for neighbour in devices.neighbours(done):
            assert done not in passed_by[neighbour]
            passed_by[neighbour].append(done)
        devices.give_back(done)
        devices.ask(done)
