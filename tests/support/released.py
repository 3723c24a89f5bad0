"""Checkpoints with the released models' configs and no weights, and a way to run them with no GPU and no memory."""

import json
import shutil

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from impasto.families.dreamid.checkpoint import OTHER_SIZES
from tests.support.families import collected
from tests.support.native import HUNYUAN
from tests.support.published import SD3, WAN_I2V, changed, config_file, published


def _parts(model, *components):
    return {component: published(f"{model}/{component}") for component in components}


_QWEN = _parts("Qwen-Image", "transformer", "text_encoder", "vae")
_FLUX = _parts("FLUX.1-dev", "transformer", "text_encoder", "vae")
_FLUX["transformer"]["axes_dims_rope"] = [16, 56, 56]  # its class's default, which the tiny config overrides
_WAN = _parts(WAN_I2V, "text_encoder") | _parts("Wan2.2-I2V-A14B-Diffusers", "vae")
_WAN_22 = published("Wan2.2-I2V-A14B-Diffusers/transformer_2", in_channels=16)
_WAN_SMALL = published("Wan2.1-T2V-14B-Diffusers/transformer", num_attention_heads=12, num_layers=30, ffn_dim=8960)
# These are for the models whose configs are not at hand.
_HEADS = dict(num_attention_heads=24, attention_head_dim=128, axes_dims_rope=[16, 56, 56])
_MROPE = dict(rope_type="default", rope_theta=1e6, mrope_section=[16, 24, 24])
_HUNYUAN_VAE = dict(block_out_channels=[128, 256, 512, 1024, 1024], layers_per_block=2, latent_channels=32)
_HUNYUAN_VAE |= dict(ffactor_spatial=16, ffactor_temporal=4)
_SQUARE = dict(height=1024, width=1024)


def _decoder(width, hidden, layers, heads, **more):
    sizes = dict(hidden_size=width, intermediate_size=hidden, num_hidden_layers=layers, num_attention_heads=heads)
    return dict(sizes, vocab_size=151936, num_key_value_heads=8, head_dim=128, layer_types=None) | more


# By the tiny family whose other files they borrow: what replaces the keys of each config, and a full-sized request.
RELEASED = {
    "qwen-image": (_QWEN, dict(height=1328, width=1328, negative_prompt=" ")),
    "qwen-edit-2511": (_QWEN | _parts("Qwen-Image-Edit-2511", "transformer"), dict(_SQUARE, negative_prompt=" ")),
    "qwen-layered": (_QWEN | _parts("Qwen-Image-Layered", "transformer", "vae"), dict(height=512, width=512, layers=2)),
    "z-image": (_parts("Z-Image-Turbo", "transformer", "text_encoder", "vae"), dict(_SQUARE, guidance_scale=0.0)),
    "flux1": (_FLUX | dict(text_encoder_2=published(f"{SD3}/text_encoder_3")), _SQUARE),
    "flux2-dev": (
        _parts("FLUX.2-dev", "transformer", "text_encoder", "vae"),
        dict(_SQUARE, text_encoder_out_layers=(0, 1, 2)),
    ),
    "sd3-medium": (
        _parts(SD3, "text_encoder", "text_encoder_2", "text_encoder_3", "vae")
        | dict(transformer=published(f"{SD3}/transformer", dual_attention_layers=list(range(13)))),
        _SQUARE,
    ),
    "longcat-edit": (
        dict(
            transformer=dict(_HEADS, num_layers=10, num_single_layers=20, joint_attention_dim=3584),
            text_encoder=_QWEN["text_encoder"],
            vae=_FLUX["vae"],
        ),
        _SQUARE,
    ),
    "ovis": (
        dict(
            transformer=dict(_HEADS, num_layers=6, num_single_layers=27, joint_attention_dim=2048),
            text_encoder=_decoder(2048, 6144, 28, 16),
            vae=_FLUX["vae"],
        ),
        _SQUARE,
    ),
    "ltx2": (
        _parts("LTX-2", "transformer", "text_encoder", "connectors", "vae", "audio_vae", "vocoder"),
        dict(height=512, width=768, num_frames=121),
    ),
    "omnigen2": (
        dict(
            transformer=dict(hidden_size=2520, num_layers=32, num_refiner_layers=2, num_attention_heads=21)
            | dict(multiple_of=256, ffn_dim_multiplier=None, axes_dim_rope=[40] * 3, text_feat_dim=2048),
            mllm=dict(text_config=_decoder(2048, 11008, 36, 16, num_key_value_heads=2, rope_parameters=_MROPE)),
            vae=_FLUX["vae"],
        ),
        dict(_SQUARE, image_guidance_scale=2.0),
    ),
    "hunyuan": (
        {
            ".": dict(hidden_size=4096, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8)
            | dict(attention_head_dim=128, num_experts=64, moe_topk=8, moe_intermediate_size=3072, num_shared_expert=1)
            | dict(vocab_size=133120, max_position_embeddings=22800, patch_embed_hidden_dim=1024, image_base_size=1024)
            | dict(vae=HUNYUAN["vae"] | _HUNYUAN_VAE, vae_downsample_factor=[16, 16])
            | dict(vit_aligner=HUNYUAN["vit_aligner"] | dict(n_embed=4096))
        },
        _SQUARE,
    ),
    "dreamid": ({}, dict(height=704, width=1280, num_frames=5)),
    "wan21-i2v": (
        _WAN | _parts(WAN_I2V, "transformer", "image_encoder", "image_processor"),
        dict(height=480, width=832, num_frames=5),
    ),
    "wan21": (_WAN | dict(transformer=_WAN_SMALL), dict(height=480, width=832, num_frames=81)),
    "wan22": (_WAN | dict(transformer=_WAN_22, transformer_2=_WAN_22), dict(height=720, width=1280, num_frames=81)),
    **collected("RELEASED"),
}


def _shallow(config):
    """Two of each kind of block: the others repeat their shapes."""
    depths = ("num_layers", "n_layers", "num_single_layers", "num_hidden_layers", "layers_per_block", "depth")
    depths += ("decoder_num_layers", "video_connector_num_layers", "audio_connector_num_layers")
    cut = {key: 2 for key in depths if isinstance(config.get(key), int)}
    cut |= {"vace_layers": [0, 1]} if "vace_layers" in config else {}
    cut |= {"text_proj_in_factor": 3} if "text_proj_in_factor" in config else {}
    return changed(config, {key: _shallow(value) for key, value in config.items() if isinstance(value, dict)} | cut)


def _token_ids(config):
    """Those of the tiny tokenizer, which stays."""
    ids = {key: value for key, value in config.items() if key.endswith(("_token_id", "_token_index"))}
    return ids | ({"text_config": _token_ids(config["text_config"])} if "text_config" in config else {})


def write_released(family, tiny, folder, shallow):
    """Load it with `diffusion_load_format="dummy"`."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for component, changes in RELEASED[family][0].items():
        path = folder / config_file(component)
        config, changes = json.loads(path.read_text()), _shallow(changes) if shallow else changes
        is_whole = "transformers_version" in changes  # then it must inherit no tiny head size
        path.write_text(json.dumps(changed(changes, _token_ids(config)) if is_whole else config | changes))
    if family == "dreamid":  # whose released sizes are the product's own
        cut = {name: dict(num_layers=2) for name in ("transformer", "text_encoder")}
        (folder / OTHER_SIZES).write_text(json.dumps(cut if shallow else {}))
    index = folder / "model_index.json"
    if shallow and index.is_file() and (layers := json.loads(index.read_text()).get("text_encoder_select_layers")):
        kept = dict(text_encoder_select_layers=[min(layer, 2) for layer in layers])
        index.write_text(json.dumps(json.loads(index.read_text()) | kept))
    if family == "hunyuan":
        tokens = folder / "tokenizer.json"
        tokens.write_text(tokens.read_text().replace("img_size_64", "img_size_1024"))
        (folder / "tokenizer_config.json").write_text(json.dumps(dict(bos_token="<s>", eos_token="</s>")))
    return folder


def silence_streams():
    """FSDP orders its work with streams, which need a driver. Call this in a process that has no other use."""
    torch.cuda.current_device, torch.cuda.get_device_capability = lambda: 0, lambda _: (9, 0)
    for name in ("Stream", "stream", "current_stream", "Event"):
        setattr(torch.cuda, name, getattr(torch.cpu, name))


class FakeCuda(TorchFunctionMode):
    """CUDA tensors have a shape, a dtype and a device but no data. Host tensors stay real, and mixing the two fails."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.uploads = 0
        self.waits = []  # calls that would block the host, though they read no value

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # which has fake tensors of its own
            return func(*args, **kwargs)
        if func is torch.nn.functional.scaled_dot_product_attention:  # choosing a kernel would ask the driver
            with self._fake:
                return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]
        if func is torch.where and args[0].is_cuda:  # which makes tensors of plain numbers, on that device
            with self._fake:
                return func(*args, **kwargs)
        is_upload = func in (torch.tensor, torch.Tensor.to) and not getattr(args[0], "is_cuda", False)
        self.uploads += is_upload
        if func is torch.linalg.solve and args[0].is_cuda:
            self.waits.append(func.__name__)
        if any(isinstance(arg, torch.device) and arg.type == "cuda" for arg in (*args, *kwargs.values())):
            if is_upload and not kwargs.get("non_blocking"):
                self.waits.append(func.__name__)
            with self._fake:
                return func(*args, **kwargs)
        return func(*args, **kwargs)
