"""The manual's links lead somewhere, its pages are all listed, and its commands use flags that exist."""

import argparse
import re
import shlex
from functools import cache
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
each_page = pytest.mark.parametrize("page", [README, *DOCS], ids=lambda page: page.name)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """The addresses of a page's links and pictures, but for those on other sites."""
    inline = [child for token in tokens(page) for child in token.children or ()]
    addresses = [urlsplit(each.attrs[key]) for each in inline for key in ("href", "src") if key in each.attrs]
    return [address for address in addresses if not address.scheme]


@cache
def anchors(page):
    """Of the page's headings, as GitHub makes them."""
    titles = [tokens(page)[index + 1] for index, token in enumerate(tokens(page)) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-") for title in titles]


def resolves(page, link):
    if not link.path and not link.fragment:
        return False
    target = (page.parent / link.path).resolve() if link.path else page
    return target.exists() and (not link.fragment or link.fragment in anchors(target))


def commands(page):
    """The words after each `impasto` in the page's shell blocks, up to the end of that command."""
    for token in tokens(page):
        if token.type == "fence" and token.info in ("sh", "bash", "console"):
            for line in re.findall(r"(?:^|[ /])impasto (.*)", token.content.replace("\\\n", ""), re.MULTILINE):
                yield shlex.split(re.split(r" (?:\|\|?|&&) ", line)[0], comments=True)


@cache
def flags_of(command):
    parser = argparse.ArgumentParser()
    import_module(f"impasto.cli.{command}").add_arguments(parser)
    return set(parser._option_string_actions)


@each_page
def test_every_link_resolves(page):
    assert [link.geturl() for link in links(page) if not resolves(page, link)] == []


@each_page
def test_no_two_headings_share_an_anchor(page):
    assert sorted(anchors(page)) == sorted(set(anchors(page)))


def test_the_readmes_table_lists_every_page():
    table = README.read_text().partition("## The manual")[2]
    assert sorted(re.findall(r"\]\(docs/([\w-]+\.md)\)", table)) == [page.name for page in DOCS]


@each_page
def test_every_flag_of_a_command_exists(page):
    for words in commands(page):
        if words == ["--version"]:
            continue
        command = "sweep" if words[:2] == ["bench", "sweep"] else words[0]
        flags = {flag[0].replace("_", "-") for word in words if (flag := re.match(r"--?[a-z][\w-]*", word))}
        assert flags <= flags_of(command), shlex.join(words)
