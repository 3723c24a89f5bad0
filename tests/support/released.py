"""Checkpoints with the released models' configs and no weights, and a way to run them with no GPU and no memory."""

import json
import shutil

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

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

# By the tiny family whose other files they borrow: changes to each config, and a full-sized request.
RELEASED = {
    "qwen-image": (
        dict(
            transformer=dict(
                num_attention_heads=24,
                attention_head_dim=128,
                num_layers=60,
                joint_attention_dim=3584,
                axes_dims_rope=[16, 56, 56],
            ),
            text_encoder=dict(text_config=_QWEN_VL),
            vae=_WAN_VAE,
        ),
        dict(height=1328, width=1328, negative_prompt=" "),
    ),
    "z-image": (
        dict(
            transformer=dict(
                dim=3840, n_heads=30, n_kv_heads=30, n_layers=30, cap_feat_dim=2560, axes_dims=[32, 48, 48]
            ),
            text_encoder=dict(
                vocab_size=151936,
                hidden_size=2560,
                intermediate_size=9728,
                num_hidden_layers=36,
                layer_types=None,
                num_attention_heads=32,
                num_key_value_heads=8,
                head_dim=128,
            ),
            vae=dict(block_out_channels=[128, 256, 512, 512], layers_per_block=2, norm_num_groups=32),
        ),
        dict(height=1024, width=1024, guidance_scale=0.0),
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


def write_released(family, tiny, folder):
    """Load it with `diffusion_load_format="dummy"`."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for component, changes in RELEASED[family][0].items():
        path = folder / component / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def silence_streams():
    """FSDP orders its work with streams, which need a driver. Call this in a process that has no other use."""
    torch.cuda.current_device = lambda: 0
    for name in ("Stream", "stream", "current_stream", "Event"):
        setattr(torch.cuda, name, getattr(torch.cpu, name))


class FakeCuda(TorchFunctionMode):
    """CUDA tensors have a shape, a dtype and a device but no data. Host tensors stay real, and mixing the two fails."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:  # choosing a kernel would ask the driver
            with self._fake:
                return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]
        if any(isinstance(arg, torch.device) and arg.type == "cuda" for arg in (*args, *kwargs.values())):
            with self._fake:
                return func(*args, **kwargs)
        return func(*args, **kwargs)
