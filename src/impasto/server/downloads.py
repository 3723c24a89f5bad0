"""An answer to a GET that holds a file in memory."""

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from impasto.server.guards.budget import Budget


class Download(Response):
    """A file that counts as an output for as long as its client reads. If there is no room, the answer is 429."""

    def __init__(self, file: bytes, media_type: str, outputs: Budget) -> None:
        super().__init__(file, media_type=media_type, headers={"Cache-Control": "private"})
        self._outputs = outputs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim = self._outputs.take(len(self.body))
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._outputs.release(claim)
