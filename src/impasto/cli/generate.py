"""turn a prompt into a file"""

import argparse
import logging
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from impasto.cli.engine_flags import add_engine_flags, engine_settings
from impasto.cli.interrupt import exit_on_interrupt
from impasto.cli.request_flags import add_request_flags, read_request
from impasto.config.build import build_config
from impasto.config.vae_default import with_default_bands
from impasto.errors import ConfigError, ImpastoError
from impasto.logs import configure_logging, level_from_environment

if TYPE_CHECKING:
    from impasto.request import Output

_IMAGE_FORMATS: dict[str, Any] = {
    ".png": ("png", 33),
    ".jpg": ("jpeg", 95),
    ".jpeg": ("jpeg", 95),
    ".webp": ("webp", 95),
}
_VIDEO_SUFFIXES = (".mp4",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub id, a folder or a file (default: demo)")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="(default: out.png, or out.mp4)")
    add_request_flags(parser)
    parser.add_argument("-n", type=int, metavar="COUNT", help="several files, numbered from 0, with seed + number")
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> None:
    with exit_on_interrupt():
        from rich.console import Console

        from impasto.api.progress import StepBar
        from impasto.engine.engine import Engine

        configure_logging(level=level_from_environment(logging.WARNING))
        request = replace(read_request(args), count=args.n)
        engine = Engine(with_default_bands(build_config(model=args.model, **engine_settings(args))), any_lora_path=True)
    with closing(engine):
        suffixes = _VIDEO_SUFFIXES if engine.makes_video else tuple(_IMAGE_FORMATS)
        target = args.output or Path(f"out{suffixes[0]}")
        _check_output(target, suffixes)
        bar = StepBar(show=True)
        # Submitted before the model is loaded, so that a mistake in it shows at once.
        ticket = engine.submit(request, partial(bar.update, 0))
        with Console(stderr=True).status("Loading and warming up"):
            engine.started.result()
        with bar:
            outputs = ticket.result().outputs
    if not engine.makes_video:  # a file for each layer
        outputs = [replace(output, data=pixels) for output in outputs for pixels in output.stills]
    for index, output in enumerate(outputs):
        path = target if len(outputs) == 1 else target.with_stem(f"{target.stem}_{index}")
        _save(output, path)
        print(f"{path}  {output.data.shape[-2]}x{output.data.shape[-3]}  seed {output.seed}")


def _check_output(path: Path, suffixes: tuple[str, ...]) -> None:
    """Refuses a file that cannot be written. It is called before the work, so that none is lost."""
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"the output {str(path)!r} must end in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write {str(path)!r}: it must be a file in a folder that exists and is writable")


def _save(output: "Output", path: Path) -> None:
    from impasto.media.images import encode_image
    from impasto.media.videos import encode_video

    try:
        if output.fps:
            path.write_bytes(encode_video(output.data, output.fps, output.sound))
        else:
            path.write_bytes(encode_image(output.data, *_IMAGE_FORMATS[path.suffix.lower()]))
    except OSError as error:
        raise ImpastoError(f"cannot write {str(path)!r}: {error.strerror}; the seed was {output.seed}") from None
