"""Holds the tests' process groups to the rules that NCCL has and gloo forgives.

Each rank writes down its calls just before it makes them, and the test's process compares the journals. So the check
adds no message and no wait between ranks, and a journal can be read even if its rank hangs or aborts.

The calls are caught at the dispatcher's `c10d` operators, which eager code, compiled regions and FSDP all reach.
Over gloo every tensor is on the host, so a misplaced one shows only where CUDA is pretended: torch's `fake` backend
stands for NCCL there, and takes no real tensor of the host's.
"""

import pickle
import sys
import threading
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import count
from math import prod
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "send", "recv_"),
)
_BACKENDS = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
_TORCH = str(Path(torch.__file__).parent)


@dataclass(eq=False)
class Call:
    """One rank's part in a collective, or one send or receive. Ranks are counted within the group."""

    operator: str
    group: str
    rank: int
    size: int
    thread: int
    where: str
    batch: int | None = None  # transfers that start together
    peer: int | None = None  # of a send or a receive
    common: dict = field(default_factory=dict)  # what the other side must give alike
    sent: list | None = None  # elements for each rank, in an all-to-all
    received: list | None = None
    is_pretended: bool = False  # so there are no other ranks
    breach: str | None = None  # of a rule that needs no other rank

    def __str__(self):
        return f"{self.operator} on rank {self.rank} of group {self.group} at {self.where}"


class Journal:
    """Writes down each call that this process makes from now on."""

    def __init__(self, path):
        self._file = path.open("ab", buffering=0)
        self._batches = count()
        self._thread = threading.local()
        self._library = torch.library.Library("c10d", "IMPL")
        for name in _OPERATORS:
            operator = getattr(torch.ops.c10d, name).default
            names = [argument.name for argument in operator._schema.arguments]
            self._library.impl(name, partial(self._note, name, names, operator), "BackendSelect", with_keyset=True)
        dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = self._as_one_batch(dist.batch_isend_irecv)

    def _as_one_batch(self, start):
        @wraps(start)
        def batch_isend_irecv(operations):
            self._thread.batch = next(self._batches)
            try:
                return start(operations)
            finally:
                self._thread.batch = None

        return batch_isend_irecv

    def _note(self, name, names, operator, keys, *arguments):
        keys = keys & _BACKENDS
        if keys.highestPriorityTypeId() == torch.DispatchKey.CPU:  # and not a compiler's tracing
            call = _describe(name, dict(zip(names, arguments, strict=False)))  # the last may be left to defaults
            call.batch = getattr(self._thread, "batch", None)
            self._file.write(pickle.dumps(call))
        # Unlike a kernel's `call_boxed`, this releases the GIL, which gloo's threads take while they hold its queue.
        return operator.redispatch(keys, *arguments)


def _describe(operator, given):
    group = dist.ProcessGroup.unbox(given["process_group"])
    call = Call(operator, group.group_name, group.rank(), group.size(), threading.get_ident(), _caller())
    call.is_pretended = dist.get_backend(group) == "fake"
    if operator == "barrier":
        return call
    values = [each for value in given.values() for each in (value if isinstance(value, list) else [value])]
    direct = [value for value in values if isinstance(value, torch.Tensor)]
    staged = [tensor for value in values if isinstance(value, list) for tensor in value]  # NCCL copies these itself
    tensors = direct + staged
    if strided := [tensor for tensor in direct if not tensor.is_contiguous()]:
        call.breach = f"a tensor is not contiguous: shape {tuple(strided[0].shape)}, strides {strided[0].stride()}"
    if call.is_pretended and not _carries_objects():
        call.breach = "a tensor is on the host, not on the rank's device"
    call.peer = given.get("dst", given.get("src"))
    call.common["dtype"] = sorted({str(tensor.dtype) for tensor in tensors})
    if operator == "alltoall_base_":
        call.sent = _shares(given["input"], given["input_split_sizes"], call.size)
        call.received = _shares(given["output"], given["output_split_sizes"], call.size)
    elif operator == "alltoall_":
        call.sent = [tensor.numel() for tensor in given["input_tensors"]]
        call.received = [tensor.numel() for tensor in given["output_tensors"]]
    else:
        call.common["size"] = sorted({tensor.numel() for tensor in tensors})
    if "root_rank" in given:
        call.common["root"] = given["root_rank"]
    if "reduce_op" in given:
        call.common["reduction"] = given["reduce_op"].op()
    return call


def _shares(tensor, splits, ranks):
    """The elements for each rank. No splits means equal ones."""
    return [rows * prod(tensor.shape[1:]) for rows in splits or [len(tensor) // ranks] * ranks]


def _carries_objects():
    """Whether the call is part of a collective of objects, whose tensors torch itself puts on the right device."""
    return any("_object" in frame.name and frame.filename.startswith(_TORCH) for frame in traceback.extract_stack())


def _caller():
    """The two innermost frames outside torch and this file."""
    places = []
    frame = sys._getframe()
    while frame and len(places) < 2:
        file = frame.f_code.co_filename
        if file != __file__ and not file.startswith(_TORCH):
            places.append(f"{file.rpartition('/')[2]}:{frame.f_lineno}")
        frame = frame.f_back
    return ", from ".join(places)


def read_journal(path):
    """A rank's calls so far. It may be in the middle of writing the last."""
    calls = []
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            calls.append(pickle.load(file))
    return calls


def find_breach(journals, finished):
    """The first breach in the ranks' journals, if any. Until they have `finished`, a call may yet find its match."""
    for call in (call for journal in journals for call in journal):
        if call.breach:
            return f"{call.breach}; {call}"
    meetings = _meetings(journals)
    for meeting in meetings:
        if disagreement := _disagreement(meeting):
            return f"{disagreement}; " + "; ".join(map(str, meeting))
    if not finished:
        return None
    for first, *others in meetings:
        if 1 + len(others) < (first.size if first.peer is None else 2):
            return f"a rank never makes the call that matches {first}"
    return _deadlock(journals, meetings)


def _meetings(journals):
    """The calls that NCCL would match with each other. It goes by order alone, and ignores tags."""
    meetings = defaultdict(list)
    for journal in journals:
        earlier = Counter()
        for call in journal:
            route = {"send": (call.rank, call.peer), "recv_": (call.peer, call.rank)}.get(call.operator)
            if call.size > 1 and not call.is_pretended:
                meetings[call.group, route, earlier[call.group, route]].append(call)
                earlier[call.group, route] += 1
    return list(meetings.values())


def _disagreement(meeting):
    first = meeting[0]
    for call in meeting:
        if call.peer is None and call.operator != first.operator:
            return "the ranks make their calls in different orders"
        for name, value in call.common.items():
            if value != first.common[name]:
                return f"the ranks differ in {name}: {first.common[name]} and {value}"
    for sender in meeting if first.sent is not None else ():
        for receiver in meeting:
            sent = sender.sent[receiver.rank]
            if sent != (expected := receiver.received[sender.rank]):
                return f"the ranks differ in size: {sender.rank} sends {sent}, and {receiver.rank} expects {expected}"
    return None


def _deadlock(journals, meetings):
    """Plays the calls as a device would: a thread's next one starts only when its last has met all its matches."""
    matches = {call: meeting for meeting in meetings for call in meeting}
    queues = [queue for journal in journals for queue in _launches_by_thread(journal)]
    started = {call for queue in queues for call in queue[-1]}

    def can_end(launch):
        return all(match in started for call in launch for match in matches.get(call, ()))

    while movable := [queue for queue in queues if queue and can_end(queue[-1])]:
        for queue in movable:
            queue.pop()
            started.update(queue[-1] if queue else ())
    if stuck := [str(queue[-1][0]) for queue in queues if queue]:
        return "the ranks make their calls in different orders, and would wait for ever in " + "; ".join(stuck)
    return None


def _launches_by_thread(journal):
    """For each thread, the calls that start together, last first."""
    threads = defaultdict(list)
    for call in reversed(journal):
        launches = threads[call.thread]
        if launches and call.batch is not None and launches[-1][0].batch == call.batch:
            launches[-1].append(call)
        else:
            launches.append([call])
    return threads.values()
