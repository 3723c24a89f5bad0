"""Puts plans in the order of a goal. Memory decides the first place where the times are too close to tell."""

from dataclasses import replace
from math import floor, log

from impasto.plan.layout import OFFLOADS, POOLS, Plan

GOALS = ("latency", "throughput", "both")
TIME_ERROR = 0.1  # about the median error on the timings that are held out of the fit
_NEAR_EQUAL = 1.005  # a ratio of costs that is too small to be worth a flag
_FAR_LESS = 3 / 4  # of the quickest plan's memory
_LEAST_SAVING = 1 / 10  # of a device's room, since half of very little is no gain
# A pool takes devices from the replicas, quantization changes the picture, and no timing has checked offload's cost.
_NOT_WORTH_MEMORY = {*POOLS, "quantization", *OFFLOADS}


def best_first(plans: list[Plan], goal: str) -> list[Plan]:
    """The plans in the goal's order, except that one with far less memory may take the first place.

    Every plan is held against the quickest alone, so that small losses cannot add up along a chain of near ties.
    """
    ordered = _quickest_first(plans, goal)
    quickest = ordered[0]
    lighter = [plan for plan in ordered if _is_as_quick(plan, quickest, goal) and _is_worth_it(plan, quickest)]
    if not lighter:
        return ordered
    lightest = min(lighter, key=lambda plan: plan.memory)
    ordered.remove(lightest)
    return [replace(lightest, chosen_over=quickest), *ordered]


def handicap(plan: Plan) -> float:
    """The factor by which a plan's times count in a ranking. Offload must win by more than the error."""
    return 1 + TIME_ERROR if plan.adds_offload else 1


def is_clearly_better(plan: Plan, other: Plan, goal: str) -> bool:
    """Whether a plan serves the goal better than another, by more than the planner's error."""
    return (1 + TIME_ERROR) * _cost(plan, goal) < _cost(other, goal)


def _quickest_first(plans: list[Plan], goal: str) -> list[Plan]:
    """Of near equals, the simpler comes first. Quantization changes the picture, so it comes after all the rest."""

    def cost(plan: Plan) -> float:
        slower = handicap(plan)
        return _cost(replace(plan, latency=plan.latency * slower, throughput=plan.throughput / slower), goal)

    least = min(map(cost, [plan for plan in plans if not plan.adds_quantization] or plans))

    def order(plan: Plan) -> tuple[float, ...]:
        tier = floor(log(cost(plan) / least, _NEAR_EQUAL))
        return plan.adds_quantization, tier, plan.adds_offload, plan.adds_a_pool, len(plan.settings), plan.memory

    return sorted(plans, key=order)


def _cost(plan: Plan, goal: str) -> float:
    """What the goal wants to be least."""
    costs = dict(latency=plan.latency, throughput=1 / plan.throughput, both=plan.latency / plan.throughput)
    return costs[goal]


def _is_as_quick(plan: Plan, quickest: Plan, goal: str) -> bool:
    """Whether each time that the goal counts is within the planner's error of the quickest plan's."""
    times = ("latency", "throughput") if goal == "both" else (goal,)
    return all(_cost(plan, time) <= (1 + TIME_ERROR) * _cost(quickest, time) for time in times)


def _is_worth_it(plan: Plan, quickest: Plan) -> bool:
    """Whether a plan needs far less memory than the quickest, and at most one method that the quickest does not."""
    saving = quickest.memory - plan.memory
    needs_far_less = plan.memory <= _FAR_LESS * quickest.memory and saving >= _LEAST_SAVING * plan.room
    added = plan.methods - quickest.methods
    return needs_far_less and len(added) <= 1 and added.isdisjoint(_NOT_WORTH_MEMORY)
