"""Adapters on a real Ray cluster."""

import pytest

from tests.executors.test_ray import serve
from tests.server.test_lora_serving import assert_a_held_read_stalls_nobody
from tests.support.loras import random_lora, save_lora

pytestmark = pytest.mark.slow


def test_a_held_read_stalls_nobody_across_two_nodes(cluster, checkpoint, stock, tmp_path):
    save_lora(random_lora(stock("flux2-klein").pipe), tmp_path / "ink.safetensors")
    for _ in range(2):
        cluster.add_node()
    with serve(cluster, checkpoint("flux2-klein"), "--ring-degree", 2, "--lora-dir", tmp_path) as server:
        server.headers = {"Authorization": server.http.headers["Authorization"]}  # for its raw sockets
        assert_a_held_read_stalls_nobody(server, tmp_path)
