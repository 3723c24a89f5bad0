"""`impasto`, in which a clip of 9 frames kills the server as its MP4 is encoded, and one of 13 is withheld."""

import os
import signal

from impasto.cli.main import main
from impasto.errors import ContentFilteredError
from impasto.media import videos

encode_video = videos.encode_video


def fatal(frames, *arguments):
    if len(frames) == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    if len(frames) == 13:
        raise ContentFilteredError("the safety checker withheld the clip")
    return encode_video(frames, *arguments)


if __name__ == "__main__":
    videos.encode_video = fatal
    main()
