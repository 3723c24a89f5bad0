"""What the groups of workers share, and what is made of their ranks' reports."""

import tempfile

from impasto.executors.answers import merged_ready
from impasto.executors.folder import SharedFolder, shared_folder_of
from impasto.messages import Ready


def test_a_replicas_token_budget_is_the_least_of_its_ranks():
    first = Ready("cuda", "bfloat16", True, token_budget=900, weight_bytes=1, samples={"job": b"data"})
    cramped = Ready("cuda", "bfloat16", True, token_budget=100, weight_bytes=2)
    heaviest = Ready("cuda", "bfloat16", True, token_budget=500, weight_bytes=3)
    merged = merged_ready([first, cramped, heaviest])
    assert (merged.token_budget, merged.weight_bytes, merged.samples) == (100, 3, first.samples)


def test_the_shared_folder_outlives_a_groups_restart_and_ends_with_the_last_group(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = SharedFolder()
    restarting = folder.enter()
    surviving = folder.enter()
    (store := shared_folder_of(str(restarting)) / "store").touch()
    folder.leave(restarting)
    restarted = folder.enter()
    assert set(store.parent.iterdir()) == {store, surviving, restarted}
    assert store.parent.stat().st_mode & 0o777 == 0o700
    folder.leave(surviving)
    folder.leave(restarted)
    assert not list(tmp_path.iterdir())


def test_a_nodes_actors_find_one_folder_by_its_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, second, stranger = (SharedFolder(secret).enter().parent for secret in ("a", "a", "b"))
    assert first == second != stranger
