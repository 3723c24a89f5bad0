"""What a request's jobs will take in this process, from their settings alone."""

from math import ceil

from impasto.catalog.settings import Settings
from impasto.catalog.settings_kinds import ClipSettings
from impasto.config.engine import EngineConfig
from impasto.engine.admission import held_bytes
from impasto.media.images import ImageFormat, image_encoding_bytes
from impasto.media.videos import video_encoding_bytes
from impasto.messages import Job
from impasto.request import Result

_STILL_COPIES = 3.5  # the pixels, their file, and that in base64
_CLIP_COPIES = 2  # the frames, and their pickle as they arrive or their file afterwards
_SOUND_BYTES_PER_SECOND = 4 * 48_000 * 2 * 4  # four copies of stereo in float32
_EVENT_BYTES = 512  # of a step's progress


def input_bytes(jobs: list[Job], config: EngineConfig) -> int:
    """The scaled inputs, with their pickle and its copy in each rank's socket buffer."""
    ranks = max(len(group.devices) for group in config.groups)
    held = held_bytes(jobs)
    inputs = jobs[0].settings.inputs
    unpadded = sum(each.frames.nbytes for each in (inputs.footage, inputs.mask_footage, *inputs.clips) if each)
    pickled = unpadded + (held - unpadded) * 3 // 4  # Pillow pads a picture's pixels, and a pickle does not
    return held + (1 + ranks) * pickled


def output_bytes(jobs: list[Job]) -> int:
    """The outputs and their previews, with every form that they take until the client has read them."""
    settings = jobs[0].settings
    pixels = _pixels(settings)
    if isinstance(settings, ClipSettings):
        sound = _SOUND_BYTES_PER_SECOND * _frames(settings) / settings.fps
        each = _CLIP_COPIES * 3 * pixels * _frames(settings) + sound
    else:
        channels = 4 if settings.transparent else 3
        each = _STILL_COPIES * channels * pixels * settings.latent_frames * (1 + jobs[0].previews)
    return len(jobs) * ceil(each + _EVENT_BYTES * settings.expected_steps)


def encoding_bytes(settings: Settings, kind: ImageFormat) -> int:
    """The working memory that it takes to make one output's file. `kind` is for a still picture."""
    pixels = _pixels(settings)
    if isinstance(settings, ClipSettings):
        return video_encoding_bytes(pixels, _frames(settings))
    return image_encoding_bytes(pixels, kind)


def clip_encoding_bytes(result: Result) -> int:
    """The same, for a clip that has been made."""
    frames, height, width, _ = result.outputs[0].data.shape
    return video_encoding_bytes(width * height, frames)


def _pixels(settings: Settings) -> int:
    """A stock pipeline's own arguments may ask for more than its size says, and some families draw less and enlarge."""
    return max(settings.width * settings.height, settings.extent.pixels)


def _frames(settings: ClipSettings) -> int:
    return max(settings.num_frames, settings.extent.frames)
