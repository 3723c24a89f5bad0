"""The commands and the code of the manual, picked by page and heading."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.fork_server import FORK_SERVER
from tests.support.server import COMMAND, Server

DOCS = Path(__file__).parents[2] / "docs"
ADDRESS = "localhost:8000"  # of the server, wherever the manual has a client
_BLOCK = re.compile(r"(?:Save (?:this|it)\s+as\s+`([\w.]+)`[^`]*?:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def section(page, heading, replacements=None):
    """The text under a second-level heading, with the test's own names and addresses in place of the page's."""
    _, found, rest = (DOCS / page).read_text().partition(f"\n## {heading}\n")
    assert found, f"{page} has no heading {heading!r}"
    text = rest.partition("\n## ")[0]
    for theirs, ours in (replacements or {}).items():
        assert theirs in text
        text = text.replace(theirs, str(ours))
    return text


def blocks(text, language):
    return [code for _, its_language, code in _BLOCK.findall(text) if its_language == language]


def run_against(server, text, folder):
    """The output of the text's second shell block, which is the client's."""
    script = blocks(text, "sh")[1].replace(ADDRESS, f"127.0.0.1:{server.port}")
    return subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True, check=True).stdout


def served_by(script):
    """The words that a shell script gives to `impasto serve`, and the variables that it sets."""
    stand_in = r"""impasto() { printf '%s\n' "$@"; echo; env; }"""
    output = subprocess.run(["bash", "-ec", f"{stand_in}\n{script}"], capture_output=True, text=True, check=True).stdout
    words, _, variables = output.partition("\n\n")
    command, *words = words.splitlines()
    assert command == "serve"
    assigned = re.findall(r"(?<!\S)(\w+)=", script)
    pairs = (line.partition("=") for line in variables.splitlines())
    return words, {name: value for name, _, value in pairs if name in assigned}


def follow(text, folder):
    """Does as a reader would, block by block, and returns what the commands print and the servers log.

    A block that the text says to save is saved. A server runs, on a free port, until the next one starts. A `text`
    block is output, and must have been printed by then.
    """
    command = f'impasto() {{ {shlex.join(FORK_SERVER.wrap(COMMAND))} "$@"; }}\n'
    printed = ""
    server = None
    with ExitStack() as running:
        for name, language, code in _BLOCK.findall(text):
            if name:
                (folder / name).write_text(code)
            elif language == "text":
                assert code in printed
            elif "impasto serve" in code:
                running.close()
                words, variables = served_by(code)
                server = running.enter_context(Server(*words, env=variables, cwd=folder))
                printed += server.log
            else:
                if ADDRESS in code:
                    code = code.replace(ADDRESS, f"127.0.0.1:{server.port}")
                interpreters = {"sh": ["bash", "-ec", command + code], "python": [sys.executable, "-c", code]}
                result = subprocess.run(interpreters[language], cwd=folder, capture_output=True, text=True)
                assert result.returncode == 0, result.stderr
                printed += result.stdout + result.stderr
    return printed
