"""Which adapters the workers read, keep and free, and who waits meanwhile. The dispatcher is real."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from impasto.catalog.lora import Lora, LoraFile
from impasto.engine.actions import Send, Start
from impasto.engine.ledger import Entry, Ticket
from impasto.errors import GenerationError, RequestError, RequestTimeoutError, UnavailableError
from impasto.families.z_image.settings import ZImageSettings
from impasto.messages import LORA_LANE, Admit, Assist, Done, Encode, FreeLora, Job, ReadLora, Sleep, Step
from impasto.request import Noise
from tests.support.pretend import CRASHED, Bench
from tests.support.selection import slow_except

LAYOUTS = {
    "one replica": {},
    "one at a time": dict(max_num_seqs=1),
    "deadlines": dict(scheduling_policy="deadline"),
    "replicas": dict(num_replicas=2),
    "elastic": dict(num_replicas=2, elastic=True),
    "pools": dict(max_num_seqs=1, encoder_devices=[1, 2], decoder_devices=[3]),
}
every_layout = pytest.mark.parametrize("flags", LAYOUTS.values(), ids=LAYOUTS)


def lora(name):
    return Lora((LoraFile(Path(name), 0, (0, 0)),), 1.0, name)


class LoraBench(Bench):
    """Its workers read adapters too, and it checks that no job reaches workers that lack one."""

    def __init__(self, **flags):
        self.reads, self.held = {}, {}  # by group, and then by number: an adapter's name
        self.stuck, self.bad = set(), set()  # names; or a group and a name
        self.times_read = Counter()
        self.needs = {}  # by job
        super().__init__(**flags)
        self._poll = self.dispatcher.poll
        self.dispatcher.poll = self._other_actions
        self.finish()

    def _other_actions(self):
        actions = []
        for action in self._poll():
            match action:
                case Send(index, _, ReadLora(number, adapter)):
                    self.reads.setdefault(index, {})[number] = adapter.name
                    self.times_read[adapter.name] += 1
                case Send(index, _, FreeLora(number)):
                    self.reads.get(index, {}).pop(number, None)
                    self.held.get(index, {}).pop(number, None)
                case _:
                    actions.append(action)
            if isinstance(action, Start):
                self.reads[action.group], self.held[action.group] = {}, {}
        return actions

    def poll(self):
        super().poll()
        for index, group in self.groups.items():
            for command in group.commands.values() if group.phase == "ready" else ():
                if isinstance(command, Assist):
                    command = self.dispatcher.groups[index].pending["denoise"].leader.command
                if isinstance(command, Encode | Admit | Step):
                    assert all(self.needs[job] <= self.names(index) for job in command.ids)
                if isinstance(command, Sleep):
                    assert not self.names(index)

    def names(self, index=0):
        return set(self.held.get(index, {}).values())

    def ask(self, *names, steps=2, tokens=10, poison=None):
        settings = ZImageSettings(prompt="", num_inference_steps=steps).derive(_loras=tuple(map(lora, names)))
        name = str(len(self.entries))
        self.needs[f"{name}/0"] = set(names)
        entry = self.entries[name] = Entry(Ticket(name), [Job(f"{name}/0", settings, Noise(0), tokens)])
        if poison:
            self.poisons[name] = Step, poison
        self.dispatcher.accept(entry)
        self.poll()
        return entry.ticket

    def run(self, *names):
        ticket = self.ask(*names)
        self.finish()
        assert self.is_right(ticket)

    def tell(self, method, *arguments):
        result = method(*arguments)
        self.poll()
        return result

    def read(self, index):
        """Ends the group's oldest read that is not stuck. Only its second rank finds an adapter bad."""
        for number, name in self.reads.get(index, {}).items() if index in self.groups else ():
            if self.groups[index].phase == "ready" and self.stuck.isdisjoint([name, (index, name)]):
                del self.reads[index][number]
                self.held.setdefault(index, {})[number] = name
                first = Done(lane=LORA_LANE, read=number)
                is_bad = not self.bad.isdisjoint([name, (index, name)])
                self.dispatcher.answered(index, [first, replace(first, read_error="is bad" if is_bad else None)])
                self.poll()
                return True
        return False

    def turn(self, index=0, **options):
        return super().turn(index, **options) or self.read(index)


@every_layout
def test_others_pass_a_request_whose_adapter_is_being_read(flags):
    bench = LoraBench(**flags)
    bench.run("loaded")
    bench.stuck.add("slow")
    waiting = [bench.ask("loaded", "slow") for _ in range(40)]
    others = [bench.ask(), bench.ask("loaded"), bench.ask("new")]
    bench.finish()
    assert all(map(bench.is_right, others))
    assert not any(ticket.done() for ticket in waiting)
    assert bench.is_at_rest
    bench.stuck.clear()
    bench.finish()
    assert all(map(bench.is_right, waiting))
    assert bench.times_read["slow"] <= len(bench.groups)


@every_layout
def test_a_read_that_hangs_fails_its_request_and_spares_the_workers(flags):
    bench = LoraBench(**flags)
    bench.stuck.add("slow")
    ticket = bench.ask("slow")
    bench.wait(599)
    assert not ticket.done()
    bench.wait(2)
    with pytest.raises(RequestTimeoutError, match="the LoRA 'slow' was not read within 600 s"):
        ticket.result(0)
    assert bench.losses == 0
    bench.stuck.clear()
    bench.run("slow")


@every_layout
def test_an_adapter_that_one_rank_refuses_fails_only_its_requests_and_is_freed_on_all(flags):
    bench = LoraBench(**flags)
    bench.bad.add("wrong")
    tickets = [bench.ask("good", "wrong"), bench.ask("good"), bench.ask("wrong")]
    bench.finish()
    assert bench.is_right(tickets[1])
    for ticket in tickets[::2]:
        assert (type(ticket.exception(0)), ticket.exception(0).param) == (RequestError, "lora")
        assert str(ticket.exception(0)) == "the LoRA 'wrong' is bad"
    assert not any("wrong" in bench.names(index) for index in bench.groups)
    bench.bad.clear()
    bench.run("wrong")


def test_a_cancelled_request_leaves_at_once():
    bench = LoraBench()
    bench.stuck.add("slow")
    bench.cancel(bench.ask("slow"))
    assert not bench.dispatcher.ledger.entries
    bench.run("other")


def test_a_long_queue_is_read_only_a_little_ahead_and_the_latest_stay():
    bench = LoraBench(max_num_seqs=2, max_cpu_loras=3)
    tickets = [bench.ask(str(number)) for number in range(50)]
    most = 0
    while bench.read(0) or bench.turn():
        most = max(most, len(bench.names()))
    assert all(map(bench.is_right, tickets))
    assert most <= 8
    assert set(bench.times_read.values()) == {1}
    assert bench.names() == {"47", "48", "49"}
    bench.run("47")
    bench.run("new")
    assert bench.names() == {"47", "49", "new"}


def test_max_loras_bounds_the_adapters_of_a_step():
    bench = LoraBench(max_loras=2, max_num_seqs=8)
    for name in "abc":
        bench.run(name)
    tickets = [bench.ask(*names, steps=6) for names in ("a", "", "ab", "b", "c")]
    bench.finish()
    assert all(map(bench.is_right, tickets))
    assert max(map(len, bench.batches)) == 4
    assert max(len(set().union(*map(bench.needs.get, batch))) for batch in bench.batches) == 2


def test_an_idle_replica_that_holds_the_adapter_is_preferred():
    bench = LoraBench(num_replicas=2)
    for _ in range(4):
        bench.run("a")
    assert bench.times_read["a"] == 1


def test_an_elastic_helper_joins_once_it_has_read_the_adapter():
    bench = LoraBench(num_replicas=2, elastic=True, parameters=10**9)
    bench.stuck.add((1, "a"))
    ticket = bench.ask("a", steps=20, tokens=4096)
    while len(bench.batches) < 3:
        bench.turn(0)
    assert not any(isinstance(command, Assist) for _, command in bench.sent)
    bench.stuck.clear()
    bench.finish()
    assert bench.is_right(ticket)
    assert any(isinstance(command, Step) and command.team for _, command in bench.sent)


def test_an_elastic_replica_that_cannot_read_an_adapter_leaves_it_to_one_that_has_it():
    bench = LoraBench(num_replicas=2, elastic=True, max_num_seqs=1)
    bench.bad.add((1, "a"))
    tickets = [bench.ask("a") for _ in range(5)]
    bench.finish()
    assert all(map(bench.is_right, tickets))
    assert bench.times_read["a"] == 2


def test_an_adapter_that_ends_its_reader_is_given_up_and_no_neighbour_is_blamed():
    bench = LoraBench()
    bench.stuck.add("fatal")
    neighbour, ticket = bench.ask(steps=4), bench.ask("fatal")
    while not ticket.done():
        if bench.reads[0] and bench.groups.get(0) and bench.groups[0].phase == "ready":
            bench.lose(0, CRASHED)
        elif not bench.turn():
            bench.wait(1)
    bench.finish()
    assert isinstance(ticket.exception(0), GenerationError)
    assert bench.losses == 3
    assert bench.is_right(neighbour)


def test_a_request_that_ends_the_workers_is_not_mistaken_for_a_slow_read():
    bench = LoraBench()
    bench.stuck.add("slow")
    ticket, poison = bench.ask("slow"), bench.ask(poison=CRASHED)
    bench.finish()
    assert isinstance(poison.exception(0), GenerationError)
    bench.stuck.clear()
    bench.finish()
    assert bench.is_right(ticket)


@every_layout
def test_a_pinned_adapter_outlasts_others_a_restart_and_a_sleep(flags):
    bench = LoraBench(max_cpu_loras=1, enable_sleep_mode=True, **flags)
    users = [index for index, spec in enumerate(bench.config.groups) if spec.stages != {"decode"}]
    bench.tell(bench.dispatcher.loras.pin, [lora("pinned")])
    for name in "abcd":
        bench.run(name)
    bench.lose(0)
    bench.finish()
    assert all("pinned" in bench.names(index) for index in users)
    bench.set_asleep(True)
    bench.finish()
    assert not any(map(bench.names, bench.groups))
    bench.set_asleep(False)
    bench.finish()
    assert [index for index in sorted(bench.groups) if bench.names(index) == {"pinned"}] == users


def test_a_pinned_adapter_whose_file_has_gone_is_not_read_again_and_again():
    bench = LoraBench()
    bench.bad.add("gone")
    bench.tell(bench.dispatcher.loras.pin, [lora("gone")])
    bench.finish()
    assert bench.is_at_rest
    assert bench.times_read["gone"] == 1
    bench.bad.clear()
    bench.run("gone")


def test_a_removed_adapter_is_freed_once_its_requests_end():
    bench = LoraBench()
    tickets = [bench.ask("a") for _ in range(2)]
    bench.until(Step)
    bench.tell(bench.dispatcher.loras.remove, lora("a"))
    assert bench.names() == {"a"}
    bench.finish()
    assert all(map(bench.is_right, tickets))
    assert not bench.names()


def test_loading_is_answered_when_every_group_has_it_or_when_none_will():
    bench = LoraBench(num_replicas=2, enable_sleep_mode=True)
    bench.stuck |= {(1, "a"), "slow"}
    bench.bad.add((1, "wrong"))
    loaded, wrong, slow = (bench.tell(bench.dispatcher.loras.load, lora(name)) for name in ("a", "wrong", "slow"))
    bench.finish()
    assert not loaded.done()
    assert isinstance(wrong.exception(0), RequestError)
    bench.stuck.remove((1, "a"))
    bench.finish()
    assert loaded.result(0) is None
    asleep = bench.set_asleep(True)
    bench.finish()
    assert asleep.done()
    assert isinstance(slow.exception(0), UnavailableError)


@every_layout
@pytest.mark.parametrize("seed", slow_except(range(12), 0))
def test_every_request_ends_whatever_the_order_of_events(flags, seed):
    dice = random.Random(seed)
    bench = LoraBench(max_cpu_loras=2, enable_sleep_mode=True, **flags)
    names = [*"abcdefg", "wrong"]
    bench.bad.add("wrong")
    tickets = [bench.ask()]
    for _ in range(400):
        index = dice.randrange(len(bench.config.groups))
        events = {
            lambda: tickets.append(bench.ask(*dice.sample(names, dice.randrange(3)))): 6,
            lambda: bench.cancel(dice.choice(tickets)): 2,
            lambda index=index: bench.turn(index): 40,
            lambda index=index: bench.read(index): 10,
            lambda index=index: index in bench.groups and bench.lose(index): 0.5,
            lambda: bench.tell(bench.dispatcher.loras.pin, map(lora, dice.sample(names, 2))): 1,
            lambda: bench.tell(bench.dispatcher.loras.remove, lora(dice.choice(names))): 1,
            lambda: bench.set_asleep(dice.random() < 0.3): 1,
            lambda: bench.wait(0.5): 2,
        }
        dice.choices(list(events), list(events.values()))[0]()
    bench.set_asleep(False)
    bench.finish()
    for ticket in tickets:
        if not ticket.cancelled():
            is_wrong = "wrong" in bench.needs[f"{ticket.id}/0"]
            assert isinstance(ticket.exception(0), RequestError) if is_wrong else bench.is_right(ticket)
    assert all(len(bench.names(index)) <= 4 for index in bench.groups)
