"""Turns a caption in the format of upstream's samples into the text that its script gives the model."""

import re

_UNREAD_SECTIONS = ("SPEAKER_TIMESTAMPS", "AUDIO_DESCRIPTION")
_TAG = re.compile(r"\[[A-Z_]+\]")
_BLANK_LINES = re.compile(r"\n\s*\n")


def plain_caption(caption: str) -> str:
    """The caption without two of its sections, the `[TAGS]` around the others, and blank lines."""
    for section in _UNREAD_SECTIONS:
        caption = _without_spans(caption, f"[{section}_START]", f"[{section}_END]")
    return _BLANK_LINES.sub("\n", _TAG.sub("", caption)).strip()


def _without_spans(text: str, opening: str, closing: str) -> str:
    kept = []
    position = 0
    while (start := text.find(opening, position)) >= 0 and (end := text.find(closing, start)) >= 0:
        kept.append(text[position:start])
        position = end + len(closing)
    return "".join(kept) + text[position:]
