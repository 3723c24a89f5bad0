"""How families are found, and what becomes of an installed package that is at fault."""

import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import impasto.families
from impasto.catalog.model import open_model
from impasto.catalog.registry import GROUP, installed
from impasto.config.build import build_config

_PRELUDE = """
from dataclasses import replace
from impasto.families.ovis import FAMILIES
NEW = replace(FAMILIES[0], name="New", pipeline="NewPipeline", releases={}, architecture=None)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package of one module on the path, as pip would."""
    names = []

    def install_package(name, source):
        (tmp_path / f"{name}.py").write_text(_PRELUDE + source)
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{GROUP}]\nfamilies = {name}:OURS\n")
        monkeypatch.syspath_prepend(tmp_path)
        names.append(name)
        installed.cache_clear()

    yield install_package
    for name in names:
        sys.modules.pop(name, None)
    installed.cache_clear()


def test_the_built_in_families_are_those_of_the_entry_point_and_of_every_folder():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["entry-points"][GROUP] == {"impasto": "impasto.families:FAMILIES"}
    assert list(installed().families.values()) == impasto.families.FAMILIES
    assert installed().faults == ()
    folders = {file.parent.name for file in Path(impasto.families.__file__).parent.glob("*/__init__.py")}
    assert {family.implementation.split(".")[2] for family in impasto.families.FAMILIES} == folders


def test_a_family_reaches_a_worker_unchanged():
    assert pickle.loads(pickle.dumps(impasto.families.FAMILIES)) == impasto.families.FAMILIES


@pytest.mark.parametrize(("words", "unwanted"), [(["models"], "torch"), (["--help"], "impasto.families")])
def test_a_command_imports_no_more_than_it_needs(words, unwanted):
    script = f"import atexit, sys; atexit.register(lambda: print({unwanted!r} in sys.modules))\n"
    script += "from impasto.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"


def test_another_packages_family_is_added(install):
    install("new_family", "OURS = [NEW]")
    assert installed().families["NewPipeline"].name == "New"
    assert installed().faults == ()


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import a_module_that_is_absent", "cannot be imported (ModuleNotFoundError"),
        ("raise SystemExit('needs a licence')", "needs a licence"),
        ("", "has no attribute 'OURS'"),
        ("OURS = NEW", "must be a list of FamilySpec, and is a FamilySpec"),
        ("OURS = [NEW, 'NewPipeline']", "must be a list of FamilySpec, and holds a str"),
        ("OURS = [replace(NEW, pipeline=dict)]", "the pipeline of New must be the name of a class"),
        ("OURS = [replace(NEW, implementation='stages.New')]", "as in 'package.module:Name'"),
        ("OURS = [replace(NEW, settings=dict)]", "the settings of New must be a subclass of Settings"),
        ("class Own(NEW.settings): style: str\nOURS = [replace(NEW, settings=Own)]", "style of New needs a default"),
        ("OURS = [replace(NEW, architecture='New')]", "the architecture of New must be an Architecture"),
        ("OURS = [replace(NEW, pipeline='QwenImagePipeline')]", "Impasto has QwenImagePipeline"),
    ],
)
def test_a_faulty_package_is_named_and_stops_no_other_model(source, fault, install, caplog):
    install("a_faulty_one", source)
    assert open_model(build_config(model="demo")).family.name == "Qwen-Image"
    (warning,) = [message for message in caplog.messages if "left out" in message]
    assert "the package a_faulty_one (a_faulty_one:OURS)" in warning
    assert fault in warning
    assert "NewPipeline" not in installed().families


def test_of_two_packages_that_claim_a_pipeline_the_first_by_name_has_it(install):
    install("second", "OURS = [replace(NEW, name='Second')]")
    install("first", "OURS = [NEW]")
    assert installed().families["NewPipeline"].name == "New"
    assert installed().faults == (
        "The family Second of the package second (second:OURS) is left out:"
        " the package first (first:OURS) has NewPipeline",
    )
