"""The memory that a worker reports as free."""

import resource
from math import inf

import psutil
import pytest
import torch

from impasto.config.build import build_config
from impasto.executors.answers import merged_ready
from impasto.host import cgroup_room
from impasto.messages import Ready, Room
from impasto.worker.room import measure_room


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def version_2(folder, limit, used):
    statistics = "anon 1\ninactive_file 30\nactive_file 20\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": statistics}


VERSION_1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "400",
    "memory/memory.stat": "total_inactive_file 100\n",
}


@pytest.mark.parametrize(
    ("memberships", "files", "room"),
    [
        ("0::/pod/box", version_2("pod/box", "1000", "400"), 650),
        ("0::/pod/box", version_2("pod/box", "max", "400") | version_2("pod", "900", "700"), 250),
        ("0::/pod/box", version_2("pod/box", "max", "400"), inf),
        ("4:memory:/docker/abc\n0::/", VERSION_1, 700),  # a container sees its own cgroup as the root
    ],
)
def test_the_tightest_cgroup_decides_and_cached_files_count_as_free(memberships, files, room, tmp_path):
    write(tmp_path, files | {"own": memberships})
    assert cgroup_room(tmp_path / "own", tmp_path) == room


def test_a_cpu_workers_room_ends_at_its_rlimit():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**33, before[1]))
    try:
        room = measure_room(build_config(), torch.device("cpu"))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert room.own_bytes == pytest.approx(2**33, rel=0.05)
    assert 0 < room.host_bytes <= psutil.virtual_memory().total


def test_a_group_reports_every_ranks_room():
    rooms = Room("a", 9, 5), Room("b", 8, 6)
    assert merged_ready([Ready("cuda", "bfloat16", True, 1, 1, rooms=(room,)) for room in rooms]).rooms == rooms
