"""make a picture or a clip from a prompt, with no server"""

import argparse
import logging
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from impasto.cli.delivery_flags import add_delivery_flags, read_delivery
from impasto.cli.engine_flags import MODEL_HELP, add_engine_flags, engine_settings
from impasto.cli.help_page import put_first
from impasto.cli.interrupt import exit_on_interrupt
from impasto.cli.request_flags import add_request_flags, read_request
from impasto.cli.words import names_a_model
from impasto.config.build import build_config, gather_settings
from impasto.config.vae_default import with_default_bands
from impasto.errors import ConfigError, ImpastoError
from impasto.logs import configure_logging, level_from_environment

if TYPE_CHECKING:
    from impasto.delivery import Delivery, Origin
    from impasto.request import Output

logger = logging.getLogger(__name__)

USAGE = "[MODEL] PROMPT [flags]"
EXAMPLES = {
    "From the small built-in model": 'impasto generate "a red circle on a white background" -o circle.png',
    "From a Hugging Face model": 'impasto generate Tongyi-MAI/Z-Image-Turbo "a fox in snow" --size 1024x768 --seed 1',
    "The same picture again, from the settings in its file": "impasto generate --from out.png -o again.png",
}
_IMAGE_FORMATS: dict[str, Any] = {
    ".png": ("png", 33),
    ".jpg": ("jpeg", 95),
    ".jpeg": ("jpeg", 95),
    ".webp": ("webp", 95),
}
_VIDEO_SUFFIXES = (".mp4",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP} (default: demo, a small built-in one)")
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="what to make; needed, unless --from gives it")
    parser.add_argument(
        "--from", dest="source", type=Path, metavar="FILE", help="make this file again; other flags beat its settings"
    )
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the file to write (default: out.png, or out.mp4)"
    )
    add_request_flags(parser)
    parser.add_argument(
        "-n", type=int, metavar="COUNT", help="make several files, numbered from 0, each with the next seed"
    )
    parser.add_argument("--generator-device", metavar="DEVICE", help="where the noise is drawn (default: cpu)")
    add_delivery_flags(parser, embeds_settings=True)
    add_engine_flags(parser)
    put_first(parser, ["--output", "--size", "--steps", "--seed", "--negative-prompt", "--image", "--lora"])


def run(args: argparse.Namespace) -> None:
    _place_lone_word(args)
    with exit_on_interrupt():
        from rich.console import Console

        from impasto.api.progress import StepBar
        from impasto.delivery import Context
        from impasto.delivery.reading import read_record
        from impasto.delivery.replay_engine import recorded_engine_settings
        from impasto.delivery.replay_request import check_inputs, recorded_request, warn_of_other_adapters
        from impasto.engine.engine import Engine

        configure_logging(level=level_from_environment(logging.WARNING))
        delivery = read_delivery(args, records_paths=True)
        settings = engine_settings(args) | {"model": args.model}
        record = read_record(args.source) if args.source else None
        if record:
            settings |= recorded_engine_settings(record, gather_settings(settings))
            args.model = settings["model"] or record.model  # so that no prompt is mistaken for a model
            args.prompt = record.prompt if args.prompt is None else args.prompt
        request = replace(read_request(args), count=args.n, generator_device=args.generator_device)
        if record:
            check_inputs(record, request)
        engine = Engine(with_default_bands(build_config(**settings)), any_lora_path=True)
    with closing(engine):
        suffixes = _VIDEO_SUFFIXES if engine.makes_video else tuple(_IMAGE_FORMATS)
        target = args.output or _default_output(suffixes[0], args.source)
        _check_output(target, suffixes)
        context = Context(engine.config.model)
        request = delivery.screen(recorded_request(record, request, engine) if record else request, context)
        prepared = engine.prepare(request)
        if record:
            if request.prompt != record.prompt == args.prompt:
                logger.warning("A filter has changed the file's prompt, so this is another picture")
            warn_of_other_adapters(record, (*engine.model.loras, *prepared.jobs[0].settings.loras))
        origin = delivery.origin(engine, request, prepared, context)
        bar = StepBar(show=True)
        # Submitted before the model is loaded, so that a mistake in it shows at once.
        ticket = engine.submit(prepared, partial(bar.update, 0))
        with Console(stderr=True).status("Loading and warming up"):
            engine.started.result()
        with bar:
            outputs = ticket.result().outputs
    if not engine.makes_video:  # a file for each layer
        outputs = [replace(output, data=pixels) for output in outputs for pixels in output.stills]
    files = [_file_of(output, target.suffix.lower(), delivery, origin) for output in outputs]  # all pass, or none
    for index, (output, file) in enumerate(zip(outputs, files, strict=True)):
        path = target if len(outputs) == 1 else target.with_stem(f"{target.stem}_{index}")
        try:
            path.write_bytes(file)
        except OSError as error:
            raise ImpastoError(f"cannot write {str(path)!r}: {error.strerror}; the seed was {output.seed}") from None
        print(f"{path}  {output.data.shape[-2]}x{output.data.shape[-3]}  seed {output.seed}")


def _place_lone_word(args: argparse.Namespace) -> None:
    """argparse takes a lone word for MODEL. It is the prompt, unless it stands beside --from and looks like a model."""
    word = args.model
    if word is None and args.source is None:
        args.usage_error("the following arguments are required: PROMPT")
    if word is None or args.prompt is not None:
        return
    if args.source is None or not (names_a_model(word) or word.startswith(("/", "./", "../", "~"))):
        args.model = None
        args.prompt = word


def _default_output(suffix: str, source: Path | None) -> Path:
    path = Path(f"out{suffix}")
    if source and path.exists() and path.samefile(source):
        raise ConfigError(f"the new file would replace {str(source)!r}; name one with -o")
    return path


def _check_output(path: Path, suffixes: tuple[str, ...]) -> None:
    """Refuses a file that cannot be written. It is called before the work, so that none is lost."""
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"the output {str(path)!r} must end in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write {str(path)!r}: it must be a file in a folder that exists and is writable")


def _file_of(output: "Output", suffix: str, delivery: "Delivery", origin: "Origin") -> bytes:
    if output.fps:
        return delivery.clip(output, origin)
    return delivery.still(output.data, origin, output.seed, *_IMAGE_FORMATS[suffix])
