"""The flags and the machine of one history."""

from functools import cache

from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.engine.costs import Costs
from impasto.messages import Course, Encode, Ready
from tests.support.pretend import OVERLAPPING

# On either device a small job's step takes a fraction of a second, and a huge one's about half a minute.
PARAMETERS = {"cpu": 10**8, "cuda": 10**10}
SMALL_TOKENS = (10, 40, 150)
HUGE_TOKENS = {"cpu": 5_000, "cuda": 20_000}
REQUEST_TIMEOUT = 40


class Deployment:
    def __init__(self, dice):
        self.device = dice.choice(["cpu", "cuda"])
        self.overlapping = dice.choice([OVERLAPPING, OVERLAPPING, frozenset(), frozenset([Stage.ENCODE])])
        self.start_seconds = dice.choice([1, 3, 12])
        self._flags = dict(
            routing=dice.choice(["least-work", "round-robin", "least-queue-length", "random", *["elastic"] * 3]),
            pools=dice.choice([*[((), ())] * 4, ((4,), ()), ((), (4,)), ((4,), (4,)), ((4, 5), (5, 6))]),
            num_replicas=dice.choice([1, 1, 2, 2, 4]),
            min_replicas=dice.choice([None, None, 1]),
            request_timeout=dice.choice([None, None, None, REQUEST_TIMEOUT]),
            scheduling_policy=dice.choice(["fifo", "deadline"]),
        )
        self.config = _config(**self._flags)

    def __str__(self):
        return f"{self.device}, side by side: {sorted(map(str, self.overlapping))}, {self._flags}"

    def ready(self, index):
        stages = self.config.groups[index].stages
        overlapping = self.overlapping & stages if len(stages) > 1 else frozenset()
        return Ready(self.device, "float32", False, 100, 0, rendezvous=str(index), overlapping=overlapping)

    def seconds(self, command, tokens):
        """What the command takes on jobs of these sizes, before any jitter."""
        return _seconds(self.device, type(command), tuple(tokens))


def true_course(job):
    """The workers' idea of a job, which differs from the front's as under a second-order sampler."""
    return dict(steps=2 * job.settings.num_inference_steps - 1, tokens=job.tokens + 5)


@cache
def _config(routing, pools, **flags):
    flags |= dict(elastic=True) if routing == "elastic" else dict(omni_lb_policy=routing)
    flags |= dict(encoder_devices=pools[0], decoder_devices=pools[1], max_replicas=4, enable_sleep_mode=True)
    flags |= dict(max_num_seqs=3, max_paused_requests=2, snapshot_interval=1, watchdog_timeout=8, startup_timeout=30)
    return build_config(scale_up_delay=3, scale_down_delay=10, **flags)


@cache
def _true_costs(device):
    costs = Costs(PARAMETERS[device])
    costs.calibrate(Ready(device, "float32", False, 100, 0))
    return costs


@cache
def _seconds(device, kind, tokens):
    seconds = _true_costs(device).expected(kind, [Course(Stage.DENOISE, 0, 1, 1, each) for each in tokens])
    return seconds / 5 if kind is Encode else seconds  # a small encoder, so that a history is mostly steps
