"""What a batch left in its folder."""

import json


def files_in(folder):
    """The bytes of each file, by its name."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def manifest_of(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
