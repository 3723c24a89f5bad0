"""The parts of the front's bound on memory that need no server."""

import asyncio
import threading
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.catalog.settings_kinds import ClipSettings
from impasto.delivery import Context, Delivery
from impasto.engine.engine import Prepared
from impasto.errors import OverloadedError, RequestError
from impasto.families.flux2.settings import Flux2KleinSettings
from impasto.families.wan.settings import WanSettings
from impasto.messages import Job
from impasto.request import Noise, Request
from impasto.server.bodies.uploads import Uploads
from impasto.server.bodies.url_encoded import parse_url_encoded
from impasto.server.downloads import Download
from impasto.server.guards.admission import AdmissionControl
from impasto.server.guards.budget import Budget
from impasto.server.guards.footprint import encoding_bytes, output_bytes
from impasto.server.guards.workspace import Workspace
from impasto.server.options import HttpOptions
from impasto.server.preparation import Forecast, Screening, decode
from tests.support.requests import as_file, sample_picture


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def test_a_small_claim_passes_a_large_one_only_into_room_that_it_will_not_need():
    async def scenario():
        budget = Budget(100, "--flag")
        first = budget.take(50)
        large = asyncio.create_task(budget.wait_for(80))
        await settle()
        budget.take(20)
        with pytest.raises(OverloadedError, match="--flag"):
            budget.take(1)  # which would fit now
        budget.release(first)
        assert ((await large).size, budget.used) == (80, 100)

    asyncio.run(scenario())


@given(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 5), st.none() | st.integers(0, 8)), max_size=20))
def test_any_claims_stay_within_the_budget_and_all_are_served(claims):
    async def scenario():
        budget = Budget(100, "--flag")
        held = []

        async def use(size, turns):
            claim = await budget.wait_for(size)
            held.append(claim)
            try:
                assert sum(each.size for each in held) <= 100
                for _ in range(turns):
                    await asyncio.sleep(0)
            finally:
                held.remove(claim)
                budget.release(claim)

        tasks = [asyncio.create_task(use(size, turns)) for size, turns, _ in claims]
        for turn in range(200):
            for task, (_, _, cancelled_at) in zip(tasks, claims, strict=True):
                if turn == cancelled_at:
                    task.cancel()
            await asyncio.sleep(0)
        assert all(task.cancelled() or task.result() is None for task in tasks)
        assert budget.used == 0

    asyncio.run(scenario())


def test_work_waits_for_the_room_of_a_thread_that_still_runs():
    async def scenario():
        workspace = Workspace(100)
        may_end = threading.Event()
        first = await workspace.start(60, may_end.wait)
        second = asyncio.create_task(workspace.start(60, lambda: "second"))
        try:
            assert await (await workspace.start(40, lambda: "small")) == "small"
            assert not second.done()
        finally:
            may_end.set()
        assert (await first, await (await second), workspace.budget.used) == (True, "second", 0)

    asyncio.run(scenario())


def test_huge_pictures_leave_a_thread_for_a_photo():
    async def scenario():
        workspace = Workspace(2**40)
        may_end = threading.Event()
        huge = [asyncio.create_task(workspace.start(2**31, may_end.wait)) for _ in range(20)]
        await asyncio.sleep(0)
        try:
            assert await (await asyncio.wait_for(workspace.start(2**28, lambda: "photo"), 60)) == "photo"
        finally:
            may_end.set()
        assert [await (await each) for each in huge] == [True] * 20

    asyncio.run(scenario())


def test_decoding_ends_with_the_picture_in_hand_when_its_client_leaves():
    has_begun, may_go_on = threading.Event(), threading.Event()
    decoded = []

    def prepare(request, request_id):
        for picture in request.pictures:
            decoded.append(picture.resize((8, 8)))
            has_begun.set()
            may_go_on.wait()

    async def scenario():
        admission = AdmissionControl(engine=None)
        uploads = Uploads([as_file(sample_picture(seed)) for seed in range(3)])
        expected = Forecast(Prepared("id", []), working_bytes=100)
        engine = SimpleNamespace(prepare=prepare)
        screening = Screening(Delivery(), Context("tiny"))
        request = asyncio.create_task(decode(engine, admission, Request("a cat"), uploads, expected, screening))
        await asyncio.to_thread(has_begun.wait)
        request.cancel()
        await asyncio.wait([request])
        may_go_on.set()
        await admission.compute(admission.workspace.budget.capacity, lambda: None)  # once the thread has ended

    asyncio.run(scenario())
    assert len(decoded) == 1


def test_an_output_stays_counted_while_a_thread_works_on_it_and_while_its_answer_is_unread():
    async def scenario():
        admission = AdmissionControl(engine=None)
        has_begun, may_end = threading.Event(), threading.Event()
        request = asyncio.create_task(admission.compute(0, lambda: has_begun.set() or may_end.wait()))
        reservation = admission.enter(request, 0)
        reservation.output = admission.outputs.take(100)
        admission.note_unsent(reservation, 30)
        try:
            await asyncio.to_thread(has_begun.wait)
            request.cancel()
            await settle()
            assert (admission.empty, admission.outputs.used) == (True, 100)
        finally:
            may_end.set()
        while reservation.users:
            await asyncio.sleep(0.001)
        assert admission.outputs.used == 30
        admission.note_unsent(reservation, 0)
        assert admission.outputs.used == 0

    asyncio.run(scenario())


def test_a_download_counts_as_an_output_while_it_is_read():
    outputs = Budget(100, "--flag")
    counted = []

    async def send(message):
        counted.append(outputs.used)

    asyncio.run(Download(bytes(60), "image/png", outputs)({"type": "http"}, None, send))
    assert (counted, outputs.used) == ([60, 60], 0)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        (Flux2KleinSettings(prompt="", width=3840, height=2160), 10),
        (Flux2KleinSettings(prompt="", width=7680, height=4320), 10),
        (WanSettings(prompt="", width=1920, height=1088, num_frames=1001, fps=50), 1),
        (WanSettings(prompt="", width=3840, height=2176, num_frames=241, fps=24), 1),
    ],
    ids=lambda value: getattr(value, "size", None),
)
def test_the_default_flags_have_room_for_what_users_ask(settings, count):
    defaults = HttpOptions()
    pixels = count * 3 * settings.width * settings.height * settings.num_frames
    previews = 0 if isinstance(settings, ClipSettings) else 3
    assert 2 * pixels <= output_bytes([Job("id", settings, Noise(), 1, previews=previews)] * count)
    assert output_bytes([Job("id", settings, Noise(), 1, previews=previews)] * count) <= defaults.max_output_bytes
    assert encoding_bytes(settings, "webp") <= defaults.max_working_bytes


@given(st.lists(st.sampled_from(["a", "=", "&", "+", "%", "%4", "%41", "%E7%8C%AB", "%ff"])), st.integers(0, 12))
def test_a_url_encoded_form_is_the_standard_librarys_wherever_its_pieces_end(marks, shift):
    text = "a=" + "x" * (2**16 - shift) + "".join(marks)
    assert parse_url_encoded(text.encode()) == parse_qsl(text, keep_blank_values=True)


def test_a_url_encoded_form_has_a_limit_on_fields():
    with pytest.raises(RequestError, match="1000"):
        parse_url_encoded(b"a=1&" * 1001)


def test_one_customers_blocked_work_leaves_threads_for_another():
    async def scenario():
        workspace = Workspace(2**26)
        release = threading.Event()
        flood = [asyncio.create_task(workspace.start(0, release.wait, "flood")) for _ in range(40)]
        try:
            await asyncio.sleep(0)
            assert await asyncio.wait_for(await workspace.start(0, lambda: "done", "quiet"), 120) == "done"
        finally:
            release.set()
        await asyncio.gather(*await asyncio.gather(*flood))

    asyncio.run(scenario())
