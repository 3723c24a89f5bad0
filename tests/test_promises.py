"""Each promise of the reliability and limits pages links to a test that exists."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["reliability.md", "limits.md"])
def test_each_promise_names_a_test_that_exists(page):
    tables = re.findall(r"Held by \|\n\|[-:|]+\n((?:\|.*\n)+)", (DOCS / page).read_text())
    assert tables
    for row in "".join(tables).splitlines():
        links = re.findall(r'\]\((\S+) "(test_\w+)"\)', row)
        assert links, row
        for path, name in links:
            assert f"def {name}(" in (DOCS / path).read_text(), name
