"""Reads the trace that a profile has written."""

import gzip
import json


def read_trace(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rb") as file:
        return json.load(file)["traceEvents"]


def marks_of(trace):
    """By name, in the order of time."""
    marks = (event for event in trace if event.get("cat") == "user_annotation")
    return {mark["name"]: mark for mark in sorted(marks, key=lambda mark: mark["ts"])}


def operators_in(trace, name, any_thread=False):
    """The names of the operators that began inside a mark."""
    mark = marks_of(trace)[name]
    operators = (event for event in trace if event.get("cat") == "cpu_op")
    during = (event for event in operators if 0 <= event["ts"] - mark["ts"] <= mark["dur"])
    return {event["name"] for event in during if any_thread or event["tid"] == mark["tid"]}
