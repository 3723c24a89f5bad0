"""The names that are promised to other packages: the exports, the docs' list and the example's imports agree."""

import ast
import re
from pathlib import Path

from impasto import extend
from impasto.extend import stages
from tests.support.recipes import section

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "examples/bria_family/impasto_bria"
EXPORTS = {f"{module.__name__}.{name}" for module in (extend, stages) for name in module.__all__}


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_example_imports_every_public_name_and_nothing_else_of_impasto():
    imported = {name for file in PACKAGE.rglob("*.py") for name in imported_names(file)}
    assert {name for name in imported if name.split(".")[0] == "impasto"} == EXPORTS


def test_the_docs_list_the_exports():
    surface = section("python.md", "Public surface")
    rows = re.findall(r"^\| `(impasto[\w.]*)` \|(.*)", surface, flags=re.MULTILINE)
    assert {f"{module}.{name}" for module, cells in rows for name in re.findall(r"`(\w+)`", cells)} == EXPORTS


def test_the_guide_quotes_the_example_as_it_is():
    guide = section("contributing.md", "Adding a family")
    files = [PACKAGE.parent / "pyproject.toml", *PACKAGE.glob("*.py")]
    source = "".join(file.read_text() for file in files)
    quotes = re.findall(r"```(?:python|toml)\n(.*?)```", guide, flags=re.DOTALL)
    assert quotes
    for quote in quotes:
        assert quote in source
