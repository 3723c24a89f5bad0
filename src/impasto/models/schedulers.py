"""Lays a request's sampler and noise levels over its family's schedule, and builds the scheduler that follows it.

The checkpoint's own scheduler is called as the stock pipelines call it. Another sampler takes over its shift.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import diffusers
import numpy as np
import torch

from impasto.catalog.samplers import FULL_NOISE, MULTISTEP, Sampler, sampler_of
from impasto.catalog.settings import Settings
from impasto.errors import RequestError, one_line
from impasto.models.sampling import Schedule, Trajectory
from impasto.request import Noise

_SHARED_KEYS = ("num_train_timesteps", "use_dynamic_shifting", "time_shift_type", "shift_terminal")
_RESPACING_KEYS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")
_FLOW: dict[str, Any] = dict(use_flow_sigmas=True, prediction_type="flow_prediction")


def requested_scheduler(pattern: Any, default: Schedule, settings: Settings) -> Any:
    """The request's own scheduler, on the host. `pattern` is the checkpoint's, and `default` the family's schedule."""
    if default.timesteps is not None:  # which fit no other levels than the family's
        for name in ("sample_solver", "timesteps", "flow_shift"):
            if getattr(settings, name) is not None:
                raise RequestError(f"{name} cannot apply, since this model sets its own timesteps", param=name)
        return new_scheduler(pattern, default)
    try:
        return new_scheduler(pattern, _as_requested(pattern, default, settings))
    except RequestError as error:
        if error.param == "sigmas":
            error.param = settings.levels_name or "num_inference_steps"
        raise


def _as_requested(pattern: Any, schedule: Schedule, settings: Settings) -> Schedule:
    if settings.levels_name:
        sigmas = np.array(settings.asked_sigmas)
        schedule = replace(schedule, sigmas=sigmas, yields_spacing=False, sampler=_own_sampler(pattern))
    if settings.timesteps:
        schedule = replace(schedule, shift=1.0, mu=None, shift_only=True)
    if settings.flow_shift is not None:
        schedule = replace(schedule, shift=settings.flow_shift, mu=None)
    elif settings.timesteps:  # to a sigma and back, and cut to a whole number, 757 may become 756
        scale = pattern.config.num_train_timesteps / FULL_NOISE
        schedule = replace(schedule, timesteps=torch.tensor(settings.timesteps) * scale)
    return replace(schedule, sampler=settings.sample_solver or schedule.sampler)


def new_scheduler(pattern: Any, schedule: Schedule) -> Any:
    """A scheduler like `pattern`, or the schedule's sampler with its shift, set to the schedule, on the host."""
    if schedule.sampler is None:
        return _set_up(pattern, schedule)
    if not pattern.config.get("use_dynamic_shifting"):
        schedule = replace(schedule, mu=None)
    if schedule.sigmas is not None:
        schedule = replace(schedule, sigmas=np.array(schedule.sigmas))  # UniPC takes no list
    if schedule.sampler == "heun":
        return _heun(_set_up(_euler_like(pattern, stochastic=False), _with_own_spacing(pattern, schedule)))
    if schedule.sampler not in MULTISTEP:
        euler = _euler_like(pattern, stochastic=schedule.sampler == "stochastic")
        return _set_up(euler, _with_own_spacing(pattern, schedule))
    scheduler = _multistep(pattern, schedule)
    if any(later >= earlier for earlier, later in pairwise(scheduler.sigmas[: schedule.steps].tolist())):
        raise RequestError(
            f"{schedule.sampler} cannot follow this schedule: once shifted, its levels do not all descend",
            param="sigmas",
        )
    return scheduler


def rehearse(pattern: Any, schedule: Schedule) -> None:
    """Takes all of a schedule's steps on a few numbers, and raises if the scheduler cannot."""
    trajectory = Trajectory.start(new_scheduler(pattern, schedule), torch.ones(1, 2, 2, 2), Noise(seed=0))
    for _ in trajectory.timesteps:
        trajectory.take_step(trajectory.latents / 2)


def _own_sampler(pattern: Any) -> Sampler | None:
    return sampler_of({**pattern.config, "_class_name": type(pattern).__name__})


def _shift_of(pattern: Any) -> float:
    return pattern.config.get("shift", pattern.config.get("flow_shift", 1.0))


def _shared_config(pattern: Any) -> dict[str, Any]:
    return {key: pattern.config[key] for key in _SHARED_KEYS if key in pattern.config}


def _euler_like(pattern: Any, stochastic: bool) -> Any:
    kind: Any = diffusers.FlowMatchEulerDiscreteScheduler
    if isinstance(pattern, kind):
        return kind.from_config(pattern.config, stochastic_sampling=stochastic)
    return kind(shift=_shift_of(pattern), stochastic_sampling=stochastic, **_shared_config(pattern))


def _with_own_spacing(pattern: Any, schedule: Schedule) -> Schedule:
    """The schedule with the checkpoint's final levels, if it respaces them: each class of scheduler does so its way."""
    if schedule.shift_only or not any(pattern.config.get(key) for key in _RESPACING_KEYS):
        return schedule
    sigmas = _set_up(pattern, schedule).sigmas[: schedule.steps].numpy()
    return replace(schedule, sigmas=sigmas, shift=1.0, mu=None, shift_only=True, yields_spacing=False)


def _heun(euler: Any) -> Any:
    """Heun over Euler's levels. It cannot be given sigmas, so they are laid out here as it lays out its own."""
    kind: Any = diffusers.FlowMatchHeunDiscreteScheduler
    heun = kind(num_train_timesteps=euler.config.num_train_timesteps)
    heun.set_timesteps(len(euler.timesteps))
    heun.timesteps = euler.timesteps.repeat_interleave(2)[1:]
    heun.sigmas = euler.sigmas.repeat_interleave(2)[1:-1]
    heun.set_begin_index(0)
    return heun


def _multistep(pattern: Any, schedule: Schedule) -> Any:
    """UniPC or DPM-Solver++. The latter cannot be given sigmas, nor stretch its own, so then it takes UniPC's."""
    unipc_kind: Any = diffusers.UniPCMultistepScheduler
    dpm_kind: Any = diffusers.DPMSolverMultistepScheduler
    is_own = schedule.sampler == _own_sampler(pattern)
    if not is_own:
        schedule = _with_own_spacing(pattern, schedule)
    elif schedule.sampler == "unipc":
        return _set_up(pattern, schedule)
    config = _FLOW | _shared_config(pattern) | {"flow_shift": _shift_of(pattern)}
    if schedule.sampler == "unipc":
        return _set_up(unipc_kind(**config), schedule)
    dpm = pattern if is_own else dpm_kind(**{key: config[key] for key in config.keys() - {"shift_terminal"}})
    has_plain_shift = not config.get("shift_terminal") and config.get("time_shift_type") != "linear"
    if has_plain_shift and _sigmas_for(dpm, schedule) is None:
        return _set_up(dpm, schedule)
    unipc = _set_up(unipc_kind(**config), schedule)
    dpm = _set_up(dpm, Schedule(schedule.steps))
    dpm.sigmas = unipc.sigmas
    dpm.timesteps = unipc.sigmas[:-1] * dpm.config.num_train_timesteps  # uncut, since no stock pipeline does this
    if schedule.timesteps is not None:
        dpm.timesteps = schedule.timesteps
    return dpm


def _sigmas_for(pattern: Any, schedule: Schedule) -> Any:
    return None if schedule.yields_spacing and pattern.config.get("use_flow_sigmas") else schedule.sigmas


def _set_up(pattern: Any, schedule: Schedule) -> Any:
    """A copy of the scheduler, set to the schedule by its own `set_timesteps`."""
    schedule = replace(schedule, sigmas=_sigmas_for(pattern, schedule))
    scheduler = type(pattern).from_config(pattern.config, **_config_changes(pattern, schedule))
    arguments: dict[str, Any] = {} if schedule.mu is None else {"mu": schedule.mu}
    try:
        if schedule.sigmas is None:
            scheduler.set_timesteps(schedule.steps, **arguments)
        else:
            scheduler.set_timesteps(sigmas=schedule.sigmas, **arguments)
        if schedule.needs_begin_index or hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)  # or else it searches its timesteps, which waits for the device
    except Exception as error:  # each scheduler refuses in its own way
        reason = one_line(error) or type(error).__name__
        raise RequestError(
            f"the {type(pattern).__name__} cannot follow this schedule: {reason}",
            param="num_inference_steps" if schedule.sigmas is None else "sigmas",
        ) from None
    if schedule.timesteps is not None:
        scheduler.timesteps = schedule.timesteps
    elif scheduler.config.get("use_flow_sigmas"):  # whole numbers, in Euler's dtype so that a graph serves all samplers
        scheduler.timesteps = scheduler.timesteps.float()
    return scheduler


def _config_changes(pattern: Any, schedule: Schedule) -> dict[str, Any]:
    config = pattern.config
    changes: dict[str, Any] = {}
    if schedule.shift is not None:
        if not config.get("use_flow_sigmas") and "shift" not in config:
            raise RequestError(
                f"the {type(pattern).__name__} has no shift to set; name a sample_solver too",
                param="sigmas" if schedule.shift_only else "flow_shift",
            )
        changes["shift" if "shift" in config else "flow_shift"] = schedule.shift
        changes["use_dynamic_shifting"] = False
    if schedule.shift_only:
        changes |= dict.fromkeys(_RESPACING_KEYS, False)
    ends_as_noise = schedule.steps == 1 if schedule.sigmas is None else schedule.sigmas[-1] > 0.999
    # A lone step ends as noise, and stretching it divides zero by zero.
    if (ends_as_noise or schedule.shift_only) and config.get("shift_terminal"):
        changes["shift_terminal"] = 0.0
    return {key: value for key, value in changes.items() if key in config}
