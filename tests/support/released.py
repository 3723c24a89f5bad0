"""Checkpoints with the released models' configs and no weights, and a way to run them with no GPU and no memory."""

import json
import shutil

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from impasto.catalog.dreamid_checkpoint import OTHER_SIZES
from tests.support.native import HUNYUAN

_WAN_VAE = dict(base_dim=96, dim_mult=[1, 2, 4, 4], num_res_blocks=2)
_UMT5 = dict(vocab_size=256384, d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64)
_WAN_14B = dict(num_attention_heads=40, attention_head_dim=128, num_layers=40, text_dim=4096, ffn_dim=13824)
_QWEN_VL = dict(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    layer_types=None,
    num_attention_heads=28,
    num_key_value_heads=4,
    head_dim=128,
    rope_parameters=dict(rope_type="default", rope_theta=1e6, mrope_section=[16, 24, 24]),
)
_QWEN = dict(
    num_attention_heads=24, attention_head_dim=128, num_layers=60, joint_attention_dim=3584, axes_dims_rope=[16, 56, 56]
)
_QWEN_PARTS = dict(transformer=_QWEN, text_encoder=dict(text_config=_QWEN_VL), vae=_WAN_VAE)
_FLUX = _QWEN | dict(num_layers=19, num_single_layers=38, joint_attention_dim=4096)
_KL_VAE = dict(
    block_out_channels=[128, 256, 512, 512],
    layers_per_block=2,
    norm_num_groups=32,
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
)
_CLIP_L = dict(
    hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12, projection_dim=768
)
_CLIP_G = dict(
    hidden_size=1280, intermediate_size=5120, num_hidden_layers=32, num_attention_heads=20, projection_dim=1280
)
_T5 = _UMT5 | dict(vocab_size=32128)
_HUNYUAN_VAE = dict(block_out_channels=[128, 256, 512, 1024, 1024], layers_per_block=2, latent_channels=32)
_HUNYUAN_VAE |= dict(ffactor_spatial=16, ffactor_temporal=4)
_SQUARE = dict(height=1024, width=1024)


def _decoder(width, hidden, layers, heads, **more):
    sizes = dict(hidden_size=width, intermediate_size=hidden, num_hidden_layers=layers, num_attention_heads=heads)
    return dict(sizes, vocab_size=151936, num_key_value_heads=8, head_dim=128, layer_types=None) | more


# By the tiny family whose other files they borrow: changes to each config, and a full-sized request.
RELEASED = {
    "qwen-image": (_QWEN_PARTS, dict(height=1328, width=1328, negative_prompt=" ")),
    "qwen-edit-2511": (_QWEN_PARTS, dict(_SQUARE, negative_prompt=" ")),
    "qwen-layered": (_QWEN_PARTS, dict(height=512, width=512, layers=2)),
    "z-image": (
        dict(
            transformer=dict(
                dim=3840, n_heads=30, n_kv_heads=30, n_layers=30, cap_feat_dim=2560, axes_dims=[32, 48, 48]
            ),
            text_encoder=_decoder(2560, 9728, 36, 32),
            vae=_KL_VAE,
        ),
        dict(_SQUARE, guidance_scale=0.0),
    ),
    "flux1": (
        dict(
            transformer=_FLUX | dict(pooled_projection_dim=768), text_encoder=_CLIP_L, text_encoder_2=_T5, vae=_KL_VAE
        ),
        _SQUARE,
    ),
    "flux2-dev": (
        dict(
            transformer=_FLUX
            | dict(num_attention_heads=48, num_layers=8, num_single_layers=48)
            | dict(joint_attention_dim=15360, axes_dims_rope=[32] * 4),
            text_encoder=dict(text_config=_decoder(5120, 32768, 40, 32, model_type="mistral", vocab_size=131072)),
            vae=_KL_VAE,
        ),
        dict(_SQUARE, text_encoder_out_layers=(0, 1, 2)),
    ),
    "sd3-medium": (
        dict(
            transformer=dict(num_attention_heads=24, attention_head_dim=64, num_layers=24, caption_projection_dim=1536)
            | dict(joint_attention_dim=4096, pooled_projection_dim=2048, dual_attention_layers=list(range(13))),
            text_encoder=_CLIP_L,
            text_encoder_2=_CLIP_G,
            text_encoder_3=_T5,
            vae=_KL_VAE,
        ),
        _SQUARE,
    ),
    "longcat-edit": (
        dict(
            transformer=_QWEN | dict(num_layers=10, num_single_layers=20),
            text_encoder=dict(text_config=_QWEN_VL),
            vae=_KL_VAE,
        ),
        _SQUARE,
    ),
    "ovis": (
        dict(
            transformer=_FLUX | dict(num_layers=6, num_single_layers=27, joint_attention_dim=2048),
            text_encoder=_decoder(2048, 6144, 28, 16),
            vae=_KL_VAE,
        ),
        _SQUARE,
    ),
    "ltx2": (
        dict(
            transformer=dict(num_attention_heads=32, attention_head_dim=128, cross_attention_dim=4096, num_layers=48)
            | dict(audio_num_attention_heads=32, audio_attention_head_dim=64, audio_cross_attention_dim=2048)
            | dict(audio_in_channels=128, audio_out_channels=128, caption_channels=3840),
            text_encoder=dict(text_config=_decoder(3840, 15360, 48, 16, head_dim=256, vocab_size=262208)),
            connectors=dict(caption_channels=3840, text_proj_in_factor=49)
            | {f"{kind}_connector_num_attention_heads": 30 for kind in ("video", "audio")}
            | {f"{kind}_connector_attention_head_dim": 128 for kind in ("video", "audio")},
            vae=dict(decoder_block_out_channels=[256, 512, 1024], decoder_layers_per_block=[5] * 4),
            audio_vae=dict(base_channels=128, latent_channels=8, mel_bins=64),
        ),
        dict(height=512, width=768, num_frames=121),
    ),
    "omnigen2": (
        dict(
            transformer=dict(hidden_size=2520, num_layers=32, num_refiner_layers=2, num_attention_heads=21)
            | dict(multiple_of=256, ffn_dim_multiplier=None, axes_dim_rope=[40] * 3, text_feat_dim=2048),
            mllm=dict(text_config=_QWEN_VL | _decoder(2048, 11008, 36, 16, num_key_value_heads=2)),
            vae=_KL_VAE,
        ),
        dict(_SQUARE, image_guidance_scale=2.0),
    ),
    "hunyuan": (
        {
            ".": dict(hidden_size=4096, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8)
            | dict(attention_head_dim=128, num_experts=64, moe_topk=8, moe_intermediate_size=3072, num_shared_expert=1)
            | dict(vocab_size=133120, max_position_embeddings=22800, patch_embed_hidden_dim=1024, image_base_size=1024)
            | dict(vae=HUNYUAN["vae"] | _HUNYUAN_VAE)
        },
        _SQUARE,
    ),
    "dreamid": ({}, dict(height=704, width=1280, num_frames=5)),
    "wan21-i2v": (
        dict(transformer=_WAN_14B | dict(added_kv_proj_dim=5120), text_encoder=_UMT5, vae=_WAN_VAE),
        dict(height=480, width=832, num_frames=5),
    ),
    "wan21": (
        dict(
            transformer=_WAN_14B | dict(num_attention_heads=12, num_layers=30, ffn_dim=8960),
            text_encoder=_UMT5,
            vae=_WAN_VAE,
        ),
        dict(height=480, width=832, num_frames=81),
    ),
    "wan22": (
        dict(transformer=_WAN_14B, transformer_2=_WAN_14B, text_encoder=_UMT5, vae=_WAN_VAE),
        dict(height=720, width=1280, num_frames=81),
    ),
}


def _shallow(config):
    """Two of each kind of block: the others repeat their shapes."""
    depths = ("num_layers", "n_layers", "num_single_layers", "num_hidden_layers", "layers_per_block")
    cut = {key: 2 for key in depths if isinstance(config.get(key), int)}
    cut |= {"text_proj_in_factor": 3} if "text_proj_in_factor" in config else {}
    return {key: _shallow(value) if isinstance(value, dict) else value for key, value in config.items()} | cut


def write_released(family, tiny, folder, shallow):
    """Load it with `diffusion_load_format="dummy"`."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for component, changes in RELEASED[family][0].items():
        path = folder / component / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | (_shallow(changes) if shallow else changes)))
    if family == "dreamid":  # whose released sizes are the product's own
        cut = {name: dict(num_layers=2) for name in ("transformer", "text_encoder")}
        (folder / OTHER_SIZES).write_text(json.dumps(cut if shallow else {}))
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
        if func is torch.nn.functional.scaled_dot_product_attention:  # choosing a kernel would ask the driver
            with self._fake:
                return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]
        is_upload = func in (torch.tensor, torch.Tensor.to) and not getattr(args[0], "is_cuda", False)
        self.uploads += is_upload
        if func is torch._fused_sdp_choice:
            return SDPBackend.FLASH_ATTENTION.value
        if func is torch.linalg.solve and args[0].is_cuda:
            self.waits.append(func.__name__)
        if any(isinstance(arg, torch.device) and arg.type == "cuda" for arg in (*args, *kwargs.values())):
            if is_upload and not kwargs.get("non_blocking"):
                self.waits.append(func.__name__)
            with self._fake:
                return func(*args, **kwargs)
        return func(*args, **kwargs)
