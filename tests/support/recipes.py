"""The commands and the code of a page of the docs."""

import re
import subprocess
from pathlib import Path


def blocks(page, language, replacements):
    """The page's blocks in a language, with the test's own addresses in place of the page's."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    for theirs, ours in replacements.items():
        assert theirs in text
        text = text.replace(theirs, str(ours))
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def recipe(page, replacements):
    """The page's first shell block and first Python block."""
    return [blocks(page, language, replacements)[0] for language in ("sh", "python")]


def run_against(server, page, folder):
    """The output of the page's second shell block, which is the client's."""
    script = blocks(page, "sh", {"localhost:8000": f"127.0.0.1:{server.port}"})[1]
    return subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True, check=True).stdout


def served_by(script):
    """The words that a shell script gives to `impasto serve`, and the variables that it exports."""
    stand_in = r"""impasto() { printf '%s\n' "$@"; echo; env; }"""
    output = subprocess.run(["bash", "-ec", f"{stand_in}\n{script}"], capture_output=True, text=True, check=True).stdout
    words, _, variables = output.partition("\n\n")
    command, *words = words.splitlines()
    assert command == "serve"
    pairs = (line.partition("=") for line in variables.splitlines())
    return words, {name: value for name, _, value in pairs if f" {name}=" in script}
