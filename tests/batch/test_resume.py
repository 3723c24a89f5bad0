"""Ids, the folder and the manifest over several runs. The maker's files spell out the row that they answer."""

import asyncio
import csv
import io
import itertools
import os
import re
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.batch.folder import STATE, open_folder
from impasto.batch.maker import Made, StoppedError
from impasto.batch.manifest import as_cell
from impasto.batch.names import checked_id
from impasto.batch.readers import read_records
from impasto.batch.recipes import weights_checksum
from impasto.batch.report import Report
from impasto.batch.rows import Defaults
from impasto.batch.run import Run
from impasto.errors import ConfigError, GenerationError, RequestError
from tests.batch.folders import files_in, manifest_of, write_rows


class Speller:
    suffix = ".png"
    concurrency = 3

    def __init__(self, model):
        self.model = model
        self.made = []
        self.starts = 0
        self.open = 0
        self.most_open = 0

    def check(self, row):
        return self.model

    def running(self):
        self.starts += 1
        return nullcontext()

    async def make(self, row):
        self.open += 1
        self.most_open = max(self.open, self.most_open)
        await asyncio.sleep(0)
        self.open -= 1
        if row.prompt == "fails":
            raise GenerationError("it failed\x1b[2J")
        self.made.append(row.id)
        seeds = [row.seed + index for index in range(row.count or 1) for _ in range(row.settings.get("layers", 1))]
        return Made(
            [(f"{self.model} {row.prompt} {seed}".encode(), seed) for seed in seeds], row.settings.get("warning", "")
        )


def run(out, *rows, model="one", overwrite=False, name="rows.jsonl"):
    source = write_rows(out.parent / name, *rows)
    maker = Speller(model)
    with open_folder(out, overwrite) as folder:
        batch = Run(source, Defaults(), maker, folder, Report())
        batch.plan(read_records(source))
        batch.make_missing()
    return maker


def row(row_id, prompt="a cat", **fields):
    return dict(id=row_id, prompt=prompt, **fields)


def pictures(out):
    return sorted(path.name for path in out.glob("*.png"))


def failures(out):
    return {item["line"]: item["message"] for item in manifest_of(out) if item["status"] == "failed"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_second_run_makes_only_what_is_missing_and_starts_nothing_if_none_is(out):
    rows = [{"prompt": f"cat {index}"} for index in range(8)]
    assert run(out, *rows).most_open == 3
    whole = files_in(out)
    assert len({item["seed"] for item in manifest_of(out)}) == 8
    (out / "00002.png").unlink()
    (out / "00005.png").write_bytes(b"")
    os.utime(out / "00001.png", (1, 1))  # as after a copy
    assert run(out, *rows).made == ["00002", "00005"]
    assert run(out, *rows).starts == 0
    assert files_in(out) == whole


def test_a_changed_row_input_or_model_is_made_again_and_a_moved_or_respelled_row_is_not(out):
    (picture := out.parent / "in.png").write_bytes(b"first")
    run(out, row("a"), row("b", image="in.png"), row("c", strength="0.50"), row("d", n=3))
    picture.write_bytes(b"second")
    rows = [row("c", strength=0.5, priority=1), row("a", "a dog"), row("b", image="in.png"), row("d")]
    assert run(out, *rows).made == ["a", "b", "d"]
    assert pictures(out) == ["a.png", "b.png", "c.png", "d.png"]
    assert b"a dog" in files_in(out)["a.png"]
    assert len(run(out, *rows, model="two").made) == 4


def test_a_row_cannot_start_from_a_result_that_the_same_run_may_replace(out):
    run(out, row("base", n=2), row("gone"))
    run(out, row("base", "a dog", n=2), row("edit", image="out/base_1.png"), row("other", image="out/gone.png"))
    assert failures(out) == {2: "its input 'base_1.png' is a result of line 1; put the row in a later batch"}


def test_a_stale_file_is_kept_and_is_not_called_done(out, capsys):
    run(out, row("a"), row("gone"))
    run(out, row("a", "fails"), row("b"))
    assert [(item["status"], item["file"]) for item in manifest_of(out)] == [("failed", None), ("done", "b.png")]
    said = capsys.readouterr().err
    assert "rows.jsonl, line 1: it failed\\x1b[2J" in said
    assert "not in the manifest: 2" in said
    assert run(out, row("a"), row("gone")).made == []


def test_a_users_files_and_links_are_replaced_only_when_asked(out):
    run(out, row("retouched"))
    (outside := out.parent / "outside").write_bytes(b"outside")
    size = (out / "retouched.png").stat().st_size
    (out / "retouched.png").write_bytes(b"x" * size)
    os.utime(out / "retouched.png", (1, 1))
    (out / "mine.png").write_bytes(b"mine")
    (out / "link.png").symlink_to(outside)
    (out / "dangling.png").symlink_to(out.parent / "nowhere")
    (out / "folder.png").mkdir()
    rows = [row(name) for name in ("retouched", "mine", "link", "dangling", "folder", "fine")]
    assert run(out, *rows).made == ["fine"]
    assert ["--overwrite" in message for message in failures(out).values()] == [True] * 4 + [False]
    assert (files_in(out)["mine.png"], files_in(out)["retouched.png"]) == (b"mine", b"x" * size)
    assert len(run(out, *rows, overwrite=True).made) == 4
    assert outside.read_bytes() == b"outside"
    assert not (out.parent / "nowhere").exists()


def test_another_files_results_and_a_users_manifest_stay(out):
    run(out, {"prompt": "a cat"})
    assert run(out, {"prompt": "a dog"}, name="other.jsonl").made == []
    assert "from 'rows.jsonl'" in failures(out)[1]
    (out / "manifest.csv").write_text("my notes")
    with pytest.raises(RequestError, match=r"'manifest\.csv' was not written by this batch"):
        run(out, {"prompt": "a cat"})
    with pytest.raises(ConfigError, match="where the manifest goes"):
        run(out, {"prompt": "a cat"}, name="out/manifest.jsonl", overwrite=True)


def test_ids_that_cannot_be_files_or_that_collide_fail_alone(out):
    bad = ["../up", "/etc/x", "a\\b", "..", ".hidden", "a\0b", "a\nb", "x" * 201, "\ud800", True, [1], " "]
    repeats = ["CAFÉ", "cafe\N{COMBINING ACUTE ACCENT}", "7"]
    good = ["café", 7.0, "manifest.csv", "-rf", "猫"]
    run(out, *map(row, good + repeats + bad))
    assert pictures(out) == sorted(["café.png", "7.png", "manifest.csv.png", "-rf.png", "猫.png"])
    assert list(failures(out)) == list(range(6, 21))
    assert "taken by line 1" in failures(out)[7]
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "rows.jsonl"]


@pytest.mark.parametrize("several", [dict(n=2), dict(layers=2)])
def test_an_id_beats_another_rows_numbered_file_whenever_it_comes(out, several):
    run(out, row("a", **several))
    assert pictures(out) == ["a_0.png", "a_1.png"]
    for folder in (out, out.with_name("fresh")):
        run(folder, row("a", **several), row("a_1", "a dog"))
        assert failures(folder) == {1: "its files are numbered, and 'a_1' is the id of line 2"}
        assert b"a dog" in files_in(folder)["a_1.png"]


@given(st.text(st.sampled_from("./\\a~ \0\n:é") | st.characters(), max_size=8))
def test_an_id_that_is_taken_names_a_visible_file_in_the_folder(text):
    with suppress(RequestError):
        name = checked_id(text) + ".png"
        assert Path(os.path.normpath(f"/out/{name}")).parts == ("/", "out", name)
        assert not name.startswith(".")


@given(st.text(st.sampled_from('=+-@ \t\r\n;,"a\x1b'), max_size=8), st.sampled_from(",;\t"))
def test_no_text_becomes_a_formula_under_any_delimiter(text, delimiter):
    csv.writer(file := io.StringIO()).writerow([1, as_cell(text), "end"])
    cells = itertools.chain(*csv.reader(io.StringIO(file.getvalue()), delimiter=delimiter))
    assert not any(re.match(r"\s*[-=+@]", cell) or "\x1b" in cell for cell in cells)


def test_the_table_guards_text_and_the_json_keeps_it(out):
    run(out, row("=1+1", '@SUM(1),\n"é"', seed=-1))
    (item,) = csv.DictReader(io.StringIO((out / "manifest.csv").read_text("utf-8-sig")))
    assert list(item.values()) == ["1", "'=1+1", "done", "'=1+1.png", "-1", '\'@SUM(1),\n"é"', ""]
    assert manifest_of(out)[0]["prompt"] == '@SUM(1),\n"é"'


@pytest.mark.parametrize("renames", range(7))
def test_a_disk_that_fails_at_any_rename_leaves_a_run_that_ends_the_same(out, renames):
    rows = [row("a", "a dog", n=2), row("b", "a dog")]
    run(whole := out.with_name("whole"), *rows)
    run(out, row("a", n=3), row("b"))
    allowed = iter(range(renames))

    def replace(draft, target):
        if next(allowed, None) is None:
            raise OSError(28, "No space left on device")
        draft.rename(target)

    with patch.object(Path, "replace", replace), pytest.raises(StoppedError, match="No space left"):
        run(out, *rows)
    assert not (out / STATE / "draft").exists()
    run(out, *rows)
    assert files_in(out) == files_in(whole)


def test_two_runs_cannot_share_a_folder(out):
    with open_folder(out), pytest.raises(ConfigError, match="another batch is writing"):
        run(out, row("a"))
    assert run(out, row("a")).made == ["a"]


def test_a_damaged_or_linked_journal_is_named(out):
    run(out, row("a"))
    (out / STATE / "journal.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(StoppedError, match="is damaged"):
        run(out, row("a"))
    (out / STATE / "draft").symlink_to(out.parent / "outside")
    with pytest.raises(ConfigError, match="no links"):
        run(out, row("a"))


def test_weights_differ_by_a_change_that_spares_their_end(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(2**23))
    before = weights_checksum(path)
    path.write_bytes(b"\1" * 2**18 + bytes(2**23 - 2**18))
    assert weights_checksum(path) != before


def test_a_warning_is_said_once_and_the_manifest_has_it_for_each_row(out, capsys):
    warnings = ["too wide", "too wide", "too long", "too wide"]
    run(out, *(row(index, warning=warning) for index, warning in enumerate(warnings)))
    assert capsys.readouterr().err.splitlines() == [
        "rows.jsonl, line 1: warning: too wide",
        "rows.jsonl, line 3: warning: too long",
        "Further rows with one of these warnings, which the manifest names: 2",
    ]
    assert [item["message"] for item in manifest_of(out)] == warnings
