"""What a chat's messages ask for: the last turn's text and pictures, and the picture that was shown before it."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Annotated, Any

from pydantic import BaseModel, Field

from impasto.config.ceilings import MAX_PROMPT_CHARACTERS
from impasto.errors import RequestError
from impasto.server.bodies.forms import abridged

Part = str | dict[str, Any]
Parts = Annotated[list[Part], Field(fail_fast=True)]  # an error for each of a great many would fill the memory

_URL_ENDS = ")\"'> \n"  # in Markdown, HTML or JSON
_PICTURE_START = re.compile(r"https?://|data:image/[\w.+-]{1,20};base64,[\w+/]{16}")  # and not just talk of one


class Message(BaseModel):
    role: str
    content: str | Parts | None = None
    images: Parts | None = Field(default=None, description="Pictures, as an answer with chat_format=images has them")

    @property
    def parts(self) -> list[Part]:
        content = [self.content] if isinstance(self.content, str) else self.content or []
        images = [{"image": each} if isinstance(each, str) else each for each in self.images or []]
        return [*content, *images]


class Conversation:
    """A chat's messages. The last turn is the user's last message, with any before it that got no answer."""

    def __init__(self, messages: list[Message]) -> None:
        spoken = [message for message in messages if message.role in ("user", "assistant")]
        while spoken and spoken[-1].role != "user":
            spoken.pop()
        if not spoken:
            raise RequestError("messages must hold at least one message with the role 'user'", param="messages")
        start = len(spoken) - len(list(takewhile(lambda message: message.role == "user", reversed(spoken))))
        self._history = spoken[:start]
        self._last_turn = _parts_of(spoken[start:])
        self._system = [message for message in messages if message.role in ("system", "developer")]

    def prompt(self) -> str:
        return _joined("prompt", [part for part in self._last_turn if not _picture_of(part)])

    def system_prompt(self) -> str:
        return _joined("system_prompt", _parts_of(self._system))

    def pictures(self) -> list[Any]:
        """The last turn's own."""
        return [picture for part in self._last_turn if (picture := _picture_of(part))]

    def earlier_picture(self) -> Any:
        """The last picture before the last turn, from either side. None if there is none."""
        return next((picture for message in reversed(self._history) for picture in _latest_first(message)), None)


def _parts_of(messages: Iterable[Message]) -> list[Part]:
    return [part for message in messages for part in message.parts]


def _joined(name: str, parts: list[Part]) -> str:
    """The parts' texts as one prompt. They are measured first, since they may fill a whole body."""
    texts = [_required_text(part) for part in parts]
    if (length := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
        problem = f"must have at most {MAX_PROMPT_CHARACTERS} characters (got {length}; --max-prompt-length)"
        raise RequestError(f"{name}: {problem}", param="messages")
    return " ".join(texts)


def _text_of(part: Part) -> str | None:
    text = part if isinstance(part, str) else part.get("text")
    return text if isinstance(text, str) else None


def _required_text(part: Part) -> str:
    if (text := _text_of(part)) is None:
        assert isinstance(part, dict)
        held = abridged(part.get("type", list(part)))
        raise RequestError(f"a message may hold text and images, and one holds {held!r:.60}", param="messages")
    return text


def _picture_of(part: Part) -> Any:
    """The picture in a part of a message, if it has one."""
    if isinstance(part, str):
        return None
    return part.get("image_url") or part.get("image")


def _latest_first(message: Message) -> Iterator[Any]:
    """The last picture of each part of a message. An answer may come back with its pictures inside its text."""
    for part in reversed(message.parts):
        picture = _picture_of(part)
        if not picture and message.role == "assistant":
            picture = _last_picture_in(_text_of(part) or "")
        if picture:
            yield picture


def _last_picture_in(text: str) -> str | None:
    """The address of a text's last Markdown image or data URL. A regular expression would stall on so many bytes."""
    start = text.rfind("data:image/")
    if (image := text.rfind("![")) > start and (target := text.find("](", image)) >= 0:
        start = target + 2
    if start < 0:
        return None
    end = len(text)
    for mark in _URL_ENDS:
        if (found := text.find(mark, start, end)) >= 0:
            end = found
    return text[start:end] if _PICTURE_START.match(text, start, end) else None
