"""Files in the place of a stock pipeline's components, and Stable Diffusion's all-in-one checkpoints."""

import logging
import re
from collections import defaultdict
from dataclasses import replace

from impasto.catalog import all_in_one
from impasto.catalog.architectures import Architecture, keys_like
from impasto.catalog.checkpoint import Checkpoint, Replacement, has_weights
from impasto.catalog.families import FamilySpec
from impasto.catalog.file_kinds import CONTROLNET, LORA, TEXT_ENCODER, VAE, recognise
from impasto.catalog.headers import read_header, refuse_unreadable_format
from impasto.catalog.original_names import Shapes
from impasto.catalog.pipeline import PipelineSettings
from impasto.catalog.replacements import describe, refusal_advice, with_replacements
from impasto.catalog.sources import PICKLE_SUFFIXES, Source
from impasto.config.engine import EngineConfig
from impasto.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

UNET = "unet"
_OPTIONAL = ("safety_checker", "feature_extractor", "image_encoder", "text_encoder_3", "tokenizer_3")
_UNET_PREFIX = "model.diffusion_model."
_UNET_INPUT = r"input_blocks\.0\.0\.weight"
# The parts of a Stable Diffusion checkpoint. The refiner's only encoder is OpenCLIP's, and keeps SDXL's second place.
_PREFIXES = {
    re.escape(_UNET_PREFIX): UNET,
    r"first_stage_model\.(?!loss\.|model_ema\.)": "vae",
    r"cond_stage_model\.|conditioner\.embedders\.0\.transformer\.": "text_encoder",
    r"conditioner\.embedders\.[01]\.model\.": "text_encoder_2",
}
# What only training reads, and tables that follow from the scheduler's config.
_OF_TRAINING = re.compile(
    r"(first_stage_model\.)?(model_ema|loss)\..*|betas|logvar|denoiser\.(log_)?sigmas"
    r"|\w*alphas_cumprod\w*|posterior_\w+"
)
# Empty tensors by which a file says how it was trained, with what each sets in the scheduler's config.
_MARKERS: dict[str, dict[str, object]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}
# As diffusers' own `from_single_file` names them, by kind and by the UNet's input channels.
_BASES = {
    ("xl", 4): "stabilityai/stable-diffusion-xl-base-1.0",
    ("xl", 9): "diffusers/stable-diffusion-xl-1.0-inpainting-0.1",
    ("refiner", 4): "stabilityai/stable-diffusion-xl-refiner-1.0",
    ("v1", 4): "stable-diffusion-v1-5/stable-diffusion-v1-5",
    ("v1", 9): "stable-diffusion-v1-5/stable-diffusion-inpainting",
}
_CONTEXT_WIDTHS = {768: "v1", 1280: "refiner", 2048: "xl"}


def is_denoiser(component: str) -> bool:
    return "transformer" in component or UNET in component or component in ("decoder", "prior")


def stable_diffusion_base(shapes: Shapes) -> str | None:
    """The hub id that has the configs for a Stable Diffusion file. None for any other, or where that is open."""
    inputs = [key for key in keys_like(_UNET_INPUT, shapes) if not key.startswith("control_model.")]
    if not inputs or len(shapes[inputs[0]]) != 4 or keys_like("input_hint_block.0", shapes):
        return None
    if any(key.startswith("edm_") for key in shapes):  # Playground 2.5 and CosXL, whose schedulers are others
        return None
    encoders = {
        "conditioner.embedders.1.model.": "xl",
        "conditioner.embedders.0.model.": "refiner",
        "cond_stage_model.transformer.": "v1",
    }
    kind = next((kind for prefix, kind in encoders.items() if any(key.startswith(prefix) for key in shapes)), None)
    widths = [shapes[key][-1] for key in keys_like(r"attn2\.to_k\.weight", shapes)]
    kind = kind or (_CONTEXT_WIDTHS.get(widths[0]) if widths else None)
    return _BASES.get((kind or "", shapes[inputs[0]][1]))


def with_stock_replacements(checkpoint: Checkpoint, config: EngineConfig) -> Checkpoint:
    """The checkpoint with the components that the settings name. The transformer's flag serves for a UNet too."""
    components = checkpoint.components()
    weights = config.weights_paths
    if "transformer" in weights and "transformer" not in components and UNET in components:
        if UNET in weights:
            raise ConfigError(f"the weights of the {UNET} are given twice")
        weights = {UNET if name == "transformer" else name: path for name, path in weights.items()}
    for component in (*config.component_paths, *weights):
        if component not in components:
            raise ConfigError(
                f"this {checkpoint.pipeline!r:.80} has no component {component!r:.80}; it has {', '.join(components)}"
            )
    spec = FamilySpec(
        name=checkpoint.pipeline,
        pipeline=checkpoint.pipeline,
        implementation="",
        settings=PipelineSettings,
        parts=tuple(components),
        optional=tuple(components) if checkpoint.is_modular else _OPTIONAL,  # blocks use only what their way needs
    )
    named = config.model_copy(update=dict(transformer_weights_path=None, component_weights_paths=weights))
    return with_replacements(checkpoint, spec, named)


def with_stock_files_examined(checkpoint: Checkpoint, download: bool) -> Checkpoint:
    """Refuses a file that is not what it is given as, and lets an all-in-one file supply the other components."""
    replaced = dict(checkpoint.replaced)
    for component, replacement in sorted(checkpoint.replaced.items()):
        source = replacement.weights
        if source is None or not source.is_file:
            continue
        if download:
            checkpoint.fetch_weights([component])
        elif not source.path.is_file():
            continue
        shapes = shapes_in(source)
        groups = _keys_by_component(shapes, checkpoint, source if is_denoiser(component) else None)
        if is_denoiser(component):
            own = groups.pop(UNET if UNET in groups else all_in_one.UNPREFIXED, frozenset())
            replaced |= _supplied(checkpoint, source, groups) if own else {}
        else:
            own = groups.get(component, frozenset())
        _refuse_other_kind(component, source, {key: shapes[key] for key in own or shapes})
        replaced[component] = replace(replacement, keys=own or None)
    return replace(checkpoint, replaced=replaced)


def shapes_in(source: Source) -> Shapes:
    """The shapes of a file's tensors, unless its format is refused. A pickle shows none."""
    if source.path.suffix in PICKLE_SUFFIXES:
        return {}
    shapes = {key: entry.shape for key, entry in read_header(source.path).tensors.items()}
    refuse_unreadable_format(str(source), None, shapes)
    return shapes


def _keys_by_component(shapes: Shapes, checkpoint: Checkpoint, warn_for: Source | None) -> dict[str, frozenset[str]]:
    """A file's keys, in the groups of Stable Diffusion's layout or else of ComfyUI's."""
    groups: dict[str, set[str]] = defaultdict(set)
    if UNET in checkpoint.components() and any(key.startswith(_UNET_PREFIX) for key in shapes):
        for key in shapes:
            groups[next((name for prefix, name in _PREFIXES.items() if re.match(prefix, key)), "")].add(key)
        others = sorted(key for key in groups.pop("", ()) if key not in _MARKERS and not _OF_TRAINING.fullmatch(key))
        if others and warn_for:
            logger.warning(
                "%r holds %d tensor(s) of no part of the model, which are not read, such as %.200r",
                str(warn_for),
                len(others),
                others[0],
            )
    else:
        for component, keys in all_in_one.keys_by_component(shapes).items():
            for key in keys:
                encoder = re.match(r"text_encoders\.([^.]+)", key)
                groups[_encoder_place(encoder[1], checkpoint) if encoder else component].add(key)
    return {component: frozenset(keys) for component, keys in groups.items()}


def _encoder_place(comfy_name: str, checkpoint: Checkpoint) -> str:
    """The component for one of ComfyUI's text encoders: CLIP-L comes before CLIP-G, and the rest go by their kind."""

    def kind(name: str) -> str:
        return next((word for word in ("clip", "t5") if word in name.lower()), "other")

    encoders = sorted(name for name in checkpoint.components() if name.startswith("text_encoder"))
    alike = [name for name in encoders if kind(checkpoint.class_name(name)) == kind(comfy_name)]
    if not alike:
        return f"text_encoders.{comfy_name}"
    return alike[-1] if comfy_name == "clip_g" else alike[0]


def _supplied(checkpoint: Checkpoint, source: Source, groups: dict[str, frozenset[str]]) -> dict[str, Replacement]:
    """The other components that a denoiser's file holds, less those that something else names."""
    supplied = {}
    for component, keys in sorted(groups.items()):
        if component in checkpoint.replaced:
            if checkpoint.replaced[component].weights != source:
                logger.info("The %s in %r is not read, since another is named", component, str(source))
        elif component not in checkpoint.components() or not has_weights(component):
            logger.warning("The %r in %r is not read, since this model runs without one", component, str(source))
        else:
            supplied[component] = Replacement(weights=source, keys=keys)
    return supplied


def _refuse_other_kind(component: str, source: Source, shapes: Shapes) -> None:
    """Refuses what is plainly another kind of file. The worker judges the rest, tensor by tensor."""
    found = recognise(shapes)
    if "controlnet" in component:
        is_wrong = found in (LORA, VAE, TEXT_ENCODER)
    elif is_denoiser(component):
        is_wrong = found in (LORA, VAE, CONTROLNET) or (component == UNET and isinstance(found, Architecture))
    else:
        is_wrong = found == LORA or isinstance(found, Architecture)
    if is_wrong:
        raise CheckpointError(f"{source} is {describe(found)}, not the {component}{refusal_advice(found, shapes)}")


def scheduler_changes(checkpoint: Checkpoint) -> dict[str, object]:
    """What a UNet's file says of the scheduler, as one that predicts velocity does."""
    source = checkpoint.replaced[UNET].weights if UNET in checkpoint.replaced else None
    keys = shapes_in(source) if source and source.is_file else {}
    return {name: value for marker, config in _MARKERS.items() if marker in keys for name, value in config.items()}
