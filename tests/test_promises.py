"""Each promise of the reliability page links to a test that exists."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_each_promise_names_a_test_that_exists():
    tables = re.findall(r"Held by \|\n\|[-:|]+\n((?:\|.*\n)+)", (DOCS / "reliability.md").read_text())
    assert tables
    for row in "".join(tables).splitlines():
        links = re.findall(r'\]\((\S+) "(test_\w+)"\)', row)
        assert links, row
        for path, name in links:
            assert f"def {name}(" in (DOCS / path).read_text(), name
