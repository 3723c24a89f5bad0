"""Each sampler as a user of diffusers would swap it into a pipeline."""

import diffusers

SAMPLERS = ("euler", "heun", "unipc", "dpm++", "stochastic")
# Stock runs these with a scheduler of their own alone, so their own tests hold the samplers to it.
OWN_SCHEDULER = ("minimax-h3",)
_FLOW = dict(use_flow_sigmas=True, prediction_type="flow_prediction")
_KINDS = {
    "euler": (diffusers.FlowMatchEulerDiscreteScheduler, {}),
    "stochastic": (diffusers.FlowMatchEulerDiscreteScheduler, dict(stochastic_sampling=True)),
    "heun": (diffusers.FlowMatchHeunDiscreteScheduler, {}),
    "unipc": (diffusers.UniPCMultistepScheduler, _FLOW),
    "dpm++": (diffusers.DPMSolverMultistepScheduler, _FLOW),
}


def swapped(scheduler, sampler, flow_shift=None):
    """The sampler's scheduler, from this one's config. The classes have two names for the shift."""
    kind, options = _KINDS[sampler]
    config = {key: value for key, value in scheduler.config.items() if not key.startswith("_")}
    shift = flow_shift or config.get("shift", config.get("flow_shift"))
    if flow_shift:
        config["use_dynamic_shifting"] = False
    return kind.from_config(config | options | dict(shift=shift, flow_shift=shift))


def over_levels(sampler, levels):
    """The sampler's scheduler, with these noise levels put in by hand."""
    kind, options = _KINDS[sampler]
    scheduler = kind(**options)
    scheduler.set_timesteps(len(levels))
    levels = list(levels)
    if sampler == "heun":
        levels = [levels[0], *(level for level in levels[1:] for _ in range(2))]
    if options is _FLOW:
        levels[0] = min(levels[0], 1 - 1e-6)  # as UniPC does, since it takes the logarithm of 1 - sigma
    scheduler.timesteps = scheduler.sigmas.new_tensor(levels) * 1000
    scheduler.sigmas = scheduler.sigmas.new_tensor([*levels, 0])
    scheduler.set_begin_index(0)
    return scheduler
