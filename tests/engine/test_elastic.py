"""Whatever happens to a job on real ranks, with teams, pauses and moves, its picture is that of one rank."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch.distributed as dist

from impasto.messages import Assist, Decode, Save, Step, Team
from impasto.worker.team import Teams
from tests.support.checkpoints import MATRIX, NATIVE
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request
from tests.support.routing import without_near_ties
from tests.support.selection import slow
from tests.support.server import Server, wait_until
from tests.support.stock import assert_same_picture, decode_picture

teams_of = cache(Teams)


def eventful_life(folder, family, root, settings):
    """Two jobs take turns, alone and in teams of every size, and after a step they move to the next replica."""
    here, size, rank = dist.get_rank(), dist.get_world_size(), Rank(folder, **settings)
    runner, places = rank.runner, tuple(f"{root}/{index}" for index in range(dist.get_world_size()))
    runner.teams = teams_of(places[here], rank.family.device)
    requests = [each | dict(num_inference_steps=5, seed=seed) for seed, each in enumerate(mixed_requests(family)[1::2])]
    jobs = [rank.job(str(index), **request) for index, request in enumerate(requests)]
    first, second = ids = [job.id for job in jobs]

    def lead(leader, kind, ids, degree):
        start = leader - leader % degree
        team = Team(places[start : start + degree], leader - start) if degree > 1 else None
        if here == leader:
            done = runner.execute(kind(ids, team))
            assert not done.failures
            return done
        return runner.execute(Assist(team)) if start <= here < start + degree else None

    def admit(leader, jobs):
        if here == leader:
            rank.admit(*jobs)
            rank.finish_preparing()

    admit(0, jobs)
    for batch, degree in (([first], size), ([second], size), (ids, 2), (ids, 1)):
        lead(0, Step, batch, degree)
    dist.broadcast_object_list(box := [runner.execute(Save(ids, leave=True)).snapshots if here == 0 else None])
    admit(last := size - 1, [replace(job, resume=box[0][job.id]) for job in jobs])
    for batch, degree in ((ids, size), ([first], 2), ([second], 1)):
        lead(last, Step, batch, degree)
    ends = [lead(last, Decode, [job_id], size) for job_id in ids]
    assert not rank.held
    if here == last:
        with without_near_ties(rank):
            return [done.outputs[job_id].data for done, job_id in zip(ends, ids, strict=True)], rank.run(requests)
    return None


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    def make(size, backend):
        root = tmp_path_factory.mktemp("places")
        for index in range(size):
            (root / str(index)).mkdir()
        return root

    return cache(make)


CASES = [
    *((family, 2, {}) for family in MATRIX | NATIVE),
    *((family, 4, {}) for family in ("qwen-image", "flux1", "z-image", "wan22", "ltx2")),
    ("qwen-image", 2, dict(cache_backend="step_cache", cache_config=dict(threshold=100))),
    ("qwen-image", 2, dict(enable_layerwise_offload=True, vae_use_tiling=True)),
]
QUICK = [("qwen-image", 2), ("wan22", 2), ("omnigen2", 2), ("flux1", 4)]


@pytest.mark.parametrize(
    ("family", "size", "settings", "backend"),
    [
        *((*case, "gloo") if case[:2] in QUICK else slow(*case, "gloo") for case in CASES),
        *(pytest.param(*case, "nccl-replicas", marks=pytest.mark.gpu(case[1])) for case in CASES),
    ],
    ids=str,
)
def test_teams_pauses_and_moves_change_no_picture(family, size, settings, backend, checkpoint, world, places):
    results = world(size, backend).run(eventful_life, checkpoint(family), family, places(size, backend), settings)
    for picture, expected in zip(*results[-1], strict=True):
        assert_same_picture(picture, expected)


@pytest.mark.slow
def test_a_server_forms_teams_and_outlives_a_member(checkpoint, stock):
    request = plain_request("qwen-image", height=512, width=512, num_inference_steps=30)
    expected = stock("qwen-image").pixels(**request)
    flags = "--elastic", "--num-replicas=2", "--dtype=float32", "--enforce-eager", "--snapshot-interval=0.05"
    with Server(checkpoint("qwen-image"), *flags) as server, ThreadPoolExecutor() as pool:

        def busy_seconds():
            lines = server.http.get("/metrics").text.splitlines()
            return [float(line.split()[1]) for line in lines if line.startswith("impasto:replica_busy_seconds_total")]

        answer = pool.submit(server.generate, **request, slo_ms=600_000, priority=-1)
        wait_until(lambda: len(busy_seconds()) == 2)  # one request, and both at work
        server.workers()[1].kill()
        assert_same_picture(decode_picture(answer.result().json()["data"][0]["b64_json"]), expected)
        server.wait_for_replicas(2)
        before = busy_seconds()
        assert_same_picture(decode_picture(server.generate(**request).json()["data"][0]["b64_json"]), expected)
        assert all(now > then for now, then in zip(busy_seconds(), before, strict=True))
