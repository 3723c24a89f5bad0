"""The families that diffusers lacks, against the libraries' layers that do the same arithmetic."""

import diffusers
import pytest
import torch
import transformers
from diffusers.models.transformers.transformer_lumina2 import Lumina2RotaryPosEmbed
from safetensors.torch import load_file
from transformers.models.hunyuan_v1_moe.modeling_hunyuan_v1_moe import HunYuanMoEV1DecoderLayer

from impasto.families.hunyuan.prefix import Prefix, Span
from impasto.models import lumina_blocks, wan_blocks
from impasto.parallel.group import SequenceGroup
from tests.support import native
from tests.support.rank import Rank
from tests.support.requests import plain_request


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def stock_hunyuan_layer(weights, index):
    config = transformers.HunYuanMoEV1Config(
        hidden_size=64, num_attention_heads=8, num_key_value_heads=2, head_dim=8, num_experts=7, moe_topk=3,
        intermediate_size=32, attn_implementation="sdpa", experts_implementation="eager",
    )  # fmt: skip
    prefix = f"model.layers.{index}."
    own = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    by_group = own.pop("self_attn.qkv_proj.weight").view(2, 6 * 8, 64).split([32, 8, 8], dim=1)
    own |= {f"self_attn.{name}_proj.weight": part.flatten(0, 1) for name, part in zip("qkv", by_group, strict=True)}
    own["mlp.shared_mlp.up_proj.weight"], own["mlp.shared_mlp.gate_proj.weight"] = own.pop(
        "mlp.shared_mlp.gate_and_up_proj.weight"
    ).chunk(2)
    for theirs, ours in (("gate_up_proj", "gate_and_up_proj"), ("down_proj", "down_proj")):
        own[f"mlp.experts.{theirs}"] = torch.stack([own.pop(f"mlp.experts.{at}.{ours}.weight") for at in range(7)])
    own["mlp.experts.gate_up_proj"] = own["mlp.experts.gate_up_proj"].roll(32, dims=1)
    layer = HunYuanMoEV1DecoderLayer(config, index).eval()
    layer.load_state_dict(own)
    return layer


def test_hunyuans_cached_prefix_equals_one_pass_of_transformers_layers(checkpoint):
    transformer = Rank(checkpoint("hunyuan")).family.denoiser.transformer
    tokens = torch.randn(21, 64, generator=torch.Generator().manual_seed(0))
    spans = [Span(tokens[:5]), Span(tokens[5:17], "all", ((0, 3, 4),)), Span(tokens[17:20]), Span(tokens[20:])]
    prefix = Prefix(transformer, 21, tokens)
    ours = [prefix.read(spans[:2]), prefix.read(spans[2:3]), prefix.read(spans[3:])]

    positions = torch.arange(21)[:, None].repeat(1, 2)
    positions[5:17] = torch.cartesian_prod(torch.arange(9, 12), torch.arange(9, 13))
    mask = torch.ones(21, 21, dtype=torch.bool).tril()
    mask[5:17, 5:17] = True
    rope, hidden = transformer.rope_at(positions).repeat(1, 1, 2)[None].unbind(2), tokens[None]
    weights = load_file(checkpoint("hunyuan") / "model-0-of-3.safetensors")
    for index in range(2):
        hidden = stock_hunyuan_layer(weights, index)(hidden, mask[None, None], position_embeddings=rope)
    torch.testing.assert_close(torch.stack(ours), hidden[0, [16, 19, 20]], atol=2e-5, rtol=0)


class DiagonalText(Lumina2RotaryPosEmbed):
    def _get_freqs_cis(self, ids):
        is_text = ids[..., :1] < ids[..., :1].max()
        return super()._get_freqs_cis(torch.where(is_text, ids[..., :1], ids))


def test_omnigen2_without_references_is_lumina2(checkpoint):
    sizes = {key: value for key, value in native.OMNIGEN2.items() if key not in ("text_feat_dim", "timestep_scale")}
    stock = diffusers.Lumina2Transformer2DModel(**sizes, cap_feat_dim=32).eval()
    weights = load_file(checkpoint("omnigen2") / "transformer/diffusion_pytorch_model.safetensors")
    assert not stock.load_state_dict(weights, strict=False).missing_keys
    stock.rope_embedder = DiagonalText(10_000, sizes["axes_dim_rope"], sizes["axes_lens"])

    rank, texts = Rank(checkpoint("omnigen2")), []
    rank.family.encoder.text_encoder.register_forward_hook(lambda _, __, output: texts.append(output.last_hidden_state))
    state = rank.state(**plain_request("omnigen2", pictures=[]))
    state.step = 2
    ours = rank.family.denoiser(rank.family.denoiser.branches(state), SequenceGroup())[0]
    mask = torch.ones(texts[0].shape[:2], dtype=torch.bool)
    expected = stock(state.latents, 1000 - state.timestep[None], texts[0], mask).sample
    torch.testing.assert_close(lumina_blocks.from_patches(ours, expected.shape), expected, atol=2e-5, rtol=0)


def test_dreamids_video_tower_is_wan_when_it_hears_nothing(checkpoint):
    rank, texts = Rank(checkpoint("dreamid")), []
    stock = diffusers.WanTransformer3DModel(**native.DREAMID["transformer"], in_channels=48, out_channels=48).eval()
    stored, weights = rank.model.checkpoint, load_file(rank.model.checkpoint.path("transformer"))
    stock.load_state_dict(
        {key: weights[stored.stored_names("transformer", f"video.{key}")[0]] for key in stock.state_dict()}
    )
    for block in rank.family.denoiser.networks[0].blocks:
        for parameter in block.video.other.project.parameters():
            parameter.zero_()
    rank.family.denoiser.embed_text.register_forward_pre_hook(lambda _, inputs: texts.append(inputs[0]))
    request = plain_request("dreamid", num_frames=597, height=32, width=32)  # so that the face is the next frame
    state = rank.state(**request | dict(pictures=request["pictures"][:1]))
    state.step = 3
    branch, latents = rank.family.denoiser.branches(state)[0], rank.family.denoiser.denoised(state).latents
    ours = rank.family.denoiser([branch], SequenceGroup())[0][:150]
    clip = torch.cat([latents, branch.condition.faces.view(1, 48, 1, 2, 2)], dim=2)
    expected = stock(clip, state.timestep[None], texts[0][None]).sample[:, :, :150]
    # Diffusers makes the time's features in float32, which alone is off by about this much.
    torch.testing.assert_close(wan_blocks.from_patches(ours, latents.shape), expected, atol=1e-4, rtol=0)
