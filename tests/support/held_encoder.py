"""`impasto`, with an MP4 encoder that blocks its thread for as long as the file at $HOLD_ENCODER exists."""

import os
import time
from pathlib import Path

from impasto.cli.main import main
from impasto.media import videos

encode_video = videos.encode_video


def held(*arguments):
    hold = Path(os.environ["HOLD_ENCODER"])
    while hold.exists():
        hold.with_suffix(".reached").touch()
        time.sleep(0.02)
    return encode_video(*arguments)


if __name__ == "__main__":
    videos.encode_video = held
    main()
