"""All that commit a89ab46 made public is still there. tests/support/surface.py says how its list was written."""

import json
from pathlib import Path

import pytest

from tests.support import surface

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def lost(released, today):
    missing = {name: set(words.split()).difference(today.get(name, ())) for name, words in released.items()}
    return {name: words for name, words in missing.items() if words}


def test_every_name_has_its_members_and_parameters():
    assert lost(RELEASED["python"], surface.python_names()) == {}


def test_every_command_has_its_flags_and_choices():
    assert lost(RELEASED["flags"], surface.flags()) == {}


def test_the_server_has_every_field_and_metric(server):
    assert lost(RELEASED["served"], surface.served(server)) == {}


@pytest.mark.parametrize(
    "route",
    [
        "GET /",
        "GET /docs",
        "GET /metrics",
        "HEAD /health",
        "HEAD /health/live",
        "HEAD /health/ready",
        "GET /v1/models/tiny",
        "GET /v1/images/files/absent.png",
        "GET /v1/videos",
        "POST /v1/videos",
        "POST /v1/videos/sync",
        "GET /v1/videos/absent",
        "GET /v1/videos/absent/content",
        "DELETE /v1/videos/absent",
    ],
)
def test_a_route_with_no_fields_in_that_list_is_known(route, server):
    method, path = route.split()
    answer = server.http.request(method, path)
    unknown = server.http.request(method, "/unknown")
    assert answer.status_code != 405
    assert (answer.status_code, answer.text.replace(path, "/unknown")) != (unknown.status_code, unknown.text)
