"""Follows one request from its arrival to its end, where it logs one line and sends its spans.

Whoever opens a trace ends it: the HTTP server, or a video job. The engine adds what it knows. A request that reaches
the engine with no trace, as from the Python API, gets one that ends with its ticket.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import NamedTuple

from impasto.errors import one_line
from impasto.tracing.caller import CUSTOMER, REQUEST_ID, Caller, trace_id_of
from impasto.tracing.summary import Http, Outcome, Stretch, Summary, Work, is_a_name, without_input, without_name
from impasto.tracing.tags import CURRENT_TAGS, Tag, about

logger = logging.getLogger(__name__)

Change = tuple[str, float]  # a phase, and when it began


class OpenSpan(NamedTuple):
    """A request's span, between its start and its end."""

    parent_headers: Caller  # with which further work stands under it
    end: Callable[[Tag, Summary], None]


# Set for the server's whole run, if it sends spans. It is given the caller, and whether the request came by HTTP.
START_SPAN: ContextVar[Callable[[Caller, bool], OpenSpan] | None] = ContextVar("start_span", default=None)
# Likewise, if it keeps accounts. It is told of each request's end, on any thread.
ON_END: ContextVar[Callable[[Summary], None] | None] = ContextVar("on_end", default=None)
_CURRENT: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Trace:
    """What is known of one request so far. It holds no input or output, so it may outlive them."""

    def __init__(self, own_id: str, caller: Caller, http: Http | None = None, is_quiet: bool = False) -> None:
        """A quiet trace, as for a probe, has no span and no line."""
        self.http = http
        self.ends_with_ticket = False
        self.engine_changes: list[Change] = []  # the list of its stopwatch, which the engine's thread adds to
        self._changes: list[Change] = [("read" if http else "prepare", time.monotonic())]
        self._is_quiet = is_quiet
        start_span = None if is_quiet else START_SPAN.get()
        self._span = start_span(caller, http is not None) if start_span else None
        self.caller = {REQUEST_ID: own_id} | caller | (self._span.parent_headers if self._span else {})
        self.tag = Tag(own_id, self.caller[REQUEST_ID], trace_id_of(self.caller), caller.get(CUSTOMER))
        self._on_end = ON_END.get()
        self._is_id_taken = False
        self._has_ended = False
        self._work: Work | None = None
        self._left_engine: float | None = None
        self._replica: int | None = None
        self._is_cancelled = False
        self._reason: str | None = None
        self._param: str | None = None

    @property
    def awaits_work(self) -> bool:
        return self._work is None and not self._has_ended

    def make_current(self) -> None:
        """Makes the rest of the current task, and the tasks and threads that it starts, part of this request."""
        _CURRENT.set(self)
        CURRENT_TAGS.set((self.tag,))

    def name_customer(self, name: str) -> None:
        """Notes whose key the current request has, also for any work that is stored with its caller."""
        self.caller[CUSTOMER] = name
        self.tag = self.tag._replace(customer=name)
        self.make_current()

    def take_id(self) -> str:
        """Its id for the engine, which must never see one twice."""
        if self._is_id_taken:
            return uuid.uuid4().hex
        self._is_id_taken = True
        return self.tag.id

    def begin(self, phase: str) -> None:
        self._changes.append((phase, time.monotonic()))

    def enter_engine(self, work: Work) -> None:
        self._work = work
        self.begin("queue")

    def leave_engine(self, replica: int | None) -> None:
        """Notes that its ticket is settled. `replica` made its result, if it has one."""
        self._replica = replica
        self._left_engine = time.monotonic()
        if self.ends_with_ticket:
            self.end()
        elif replica is not None:
            self._changes.append(("encode", self._left_engine))

    def fail(self, reason: str, param: str | None = None) -> None:
        """Notes why the request fails. The first reason stands, since later ones follow from it."""
        if self._reason is not None:
            return
        if param and not is_a_name(param):
            self._reason = without_name(reason)
        else:
            self._reason = without_input(reason)
            self._param = param

    def cancel(self, reason: str | None = None) -> None:
        self._is_cancelled = True
        if reason:
            self.fail(reason)

    def end(self) -> None:
        """Logs the request and sends its spans, unless that has been done."""
        if self._has_ended or self._is_quiet:
            return
        self._has_ended = True
        summary = Summary(
            id=self.tag.id,
            outcome=self._outcome(),
            stretches=self._stretches(time.monotonic()),
            http=self.http,
            work=self._work,
            replica=self._replica,
            reason=self._reason,
            param=self._param,
            customer=self.tag.customer,
        )
        level = logging.DEBUG if summary.outcome == "answered" else logging.INFO
        if logger.isEnabledFor(level):
            logger.log(level, "%s", summary.line(), extra={**about(self.tag), "summary": summary.fields()})
        if self._on_end:
            self._on_end(summary)
        if self._span:
            self._span.end(self.tag, summary)

    def _outcome(self) -> Outcome:
        is_work_open = self._work is not None and self._left_engine is None
        if self._is_cancelled or is_work_open:
            return "cancelled"
        if self.http is None or self._work is not None:
            return "failed" if self._reason else "finished"
        if self.http.status == 500:
            return "failed"
        return "refused" if self._reason else "answered"

    def _stretches(self, now: float) -> list[Stretch]:
        """Its own phases and the engine's, in order. The engine may go on for a moment with a cancelled request."""
        until = self._left_engine or now
        in_engine = [(phase, start) for phase, start in list(self.engine_changes) if start < until]
        changes = sorted([*self._changes, *in_engine], key=lambda change: change[1])
        return [Stretch(phase, start, end) for (phase, start), (_, end) in pairwise([*changes, ("", now)])]


def current_trace() -> Trace | None:
    return _CURRENT.get()


def new_request_id() -> str:
    """A unique id for the engine: that of the current request, or else a new one. It is never a client's."""
    trace = _CURRENT.get()
    return trace.take_id() if trace else uuid.uuid4().hex


def trace_for_ticket(ticket_id: str) -> Trace:
    """The current request's trace if this is its work, or else a new one, under the same caller."""
    current = _CURRENT.get()
    if current and current.tag.id == ticket_id and current.awaits_work:
        return current
    trace = Trace(ticket_id, current_caller())
    trace.ends_with_ticket = True
    return trace


def current_caller() -> Caller:
    """What to store with work that outlives the current request, for `resumed`."""
    trace = _CURRENT.get()
    return dict(trace.caller) if trace else {}


@contextmanager
def resumed(own_id: str, caller: Caller) -> Iterator[Trace]:
    """Runs a stored job under its caller, in a task of its own. `own_id` is the id that the job gives the engine.

    An error that leaves the block is the job's reason to fail. For one that is caught inside, call the trace's `fail`.
    """
    trace = Trace(own_id, caller)
    trace.make_current()
    try:
        yield trace
    except asyncio.CancelledError:
        trace.cancel()
        raise
    except Exception as error:
        trace.fail(one_line(error))
        raise
    finally:
        trace.end()
