"""Tiny checkpoints of the families that diffusers lacks, in their released layouts.

Upstream's own loaders have read these very files, and gave the results in tests/upstream. A weight depends on its name,
so renaming one, or changing a size here, fails the comparison.
"""

import json
from pathlib import Path

import diffusers as df
import torch
import transformers as tf
from diffusers.models.autoencoders.autoencoder_mmaudio import MMAudioAutoencoder
from safetensors.torch import save_file

from impasto.families.dreamid import blocks as dreamid_blocks
from impasto.families.dreamid import mmaudio
from impasto.families.dreamid.checkpoint import OTHER_SIZES, DreamIdCheckpoint
from impasto.families.hunyuan import conversation, stored, vae
from impasto.families.omnigen2 import stages as omnigen2_model
from tests.support import text_encoders as text
from tests.support.tiny_pipelines import kl_vae

OMNIGEN2 = dict(
    hidden_size=168, num_layers=2, num_refiner_layers=1, num_attention_heads=14, num_kv_heads=7, multiple_of=8,
    ffn_dim_multiplier=0.25, in_channels=16, axes_dim_rope=[4, 4, 4], axes_lens=[512] * 3, text_feat_dim=text.WIDTH,
    timestep_scale=1000.0,
)  # fmt: skip
HUNYUAN = dict(
    model_type="hunyuan_image_3_moe", hidden_size=64, num_hidden_layers=2, num_attention_heads=8, num_key_value_heads=2,
    attention_head_dim=8, num_experts=7, moe_topk=[3, 3], moe_intermediate_size=[32, 32], num_shared_expert=[1, 1],
    vocab_size=text.VOCAB, max_position_embeddings=2048, rms_norm_eps=1e-5, rope_theta=10_000.0, use_qk_norm=True,
    use_mixed_mlp_moe=True, patch_embed_hidden_dim=32, image_base_size=64, vae_downsample_factor=[4, 4],
    rope_scaling=dict(type="custom"),
    vae=dict(
        in_channels=3, out_channels=3, latent_channels=8, block_out_channels=[32, 32, 64], layers_per_block=1,
        ffactor_spatial=4, ffactor_temporal=2, sample_size=384, sample_tsize=8, scaling_factor=0.56,
    ),
    vit=dict(
        hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, num_channels=3,
        num_patches=16, patch_size=4, hidden_act="gelu_pytorch_tanh", layer_norm_eps=1e-6, attention_dropout=0.0,
        _attn_implementation="sdpa", output_attentions=False, output_hidden_states=False, use_return_dict=True,
    ),
    vit_processor=dict(max_num_patches=22, patch_size=4, image_mean=[0.5] * 3, image_std=[0.5] * 3, resample=2),
    vit_aligner=dict(projector_type="mlp_gelu", input_dim=32, n_embed=64, depth=2),
)  # fmt: skip
SYSTEM_PROMPTS = dict(
    unified_system_prompt_en="\nDescribe the image, then generate.\n",
    t2i_system_prompt_en_vanilla="Generate a new image.",
    t2i_system_prompt_en_recaption="Describe the image.",
)
DREAMID = dict(
    transformer=dict(num_attention_heads=4, attention_head_dim=12, ffn_dim=64, num_layers=2, text_dim=text.WIDTH),
    text_encoder=dict(vocab_size=text.VOCAB, d_model=text.WIDTH, d_kv=8, d_ff=64, num_layers=2, num_heads=4),
    vae=dict(base_dim=4, decoder_base_dim=8),
    sound_vae=dict(hidden_channels=8),
    vocoder=dict(upsample_initial_channel=64, resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1, 3, 5]]),
)
_PICTURE_TOKENS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _weights(model, rename=lambda name: name):
    return {rename(name): tensor.contiguous().clone() for name, tensor in model.state_dict().items()}


def _omnigen2_encoder():
    """With the class's defaults, as it was when upstream read it."""
    tiny = text.qwen_vl()["text_encoder"].config
    rope = dict(rope_type="default", rope_theta=1e6, mrope_section=[2, 1, 1])
    ends = {key: getattr(tiny.text_config, key) for key in ("bos_token_id", "eos_token_id")}
    config = tf.Qwen2_5_VLConfig(
        text_config=dict(text.decoder_sizes(), rope_parameters=rope, **ends),
        vision_config=dict(text.QWEN_VISION),
        **{key: getattr(tiny, key) for key in _PICTURE_TOKENS},
    )
    return tf.Qwen2_5_VLForConditionalGeneration(config)


def omnigen2():
    return dict(transformer=omnigen2_model.stored_network(OMNIGEN2), mllm=_omnigen2_encoder(), vae=kl_vae())


def write_omnigen2(parts, folder):
    index = dict(
        _class_name="OmniGen2Pipeline",
        transformer=["transformer_omnigen2", "OmniGen2Transformer2DModel"],
        scheduler=["scheduling_flow_match_euler_discrete", "FlowMatchEulerDiscreteScheduler"],
        mllm=["transformers", "Qwen2_5_VLForConditionalGeneration"],
        processor=["transformers", "Qwen2_5_VLProcessor"],
        vae=["diffusers", "AutoencoderKL"],
    )
    _write_json(folder / "model_index.json", index)
    _write_json(folder / "transformer/config.json", OMNIGEN2)
    _write_json(
        folder / "scheduler/scheduler_config.json", dict(_class_name=index["scheduler"][1], dynamic_time_shift=True)
    )
    save_file(_weights(parts["transformer"]), folder / "transformer/diffusion_pytorch_model.safetensors")
    (folder / "transformer/transformer_omnigen2.py").write_text("raise SystemExit('remote code ran')")
    for name, part in (("mllm", parts["mllm"]), ("vae", parts["vae"]), ("processor", text.qwen_processor())):
        part.save_pretrained(folder / name)


def hunyuan():
    return dict(
        transformer=stored.StoredNetwork(HUNYUAN),
        vae=vae.StoredVae(HUNYUAN["vae"]),
        vision_model=conversation.stored_vision(HUNYUAN),
    )


def write_hunyuan(parts, folder, instruct=False):
    generation = dict(sequence_template="pretrain", bot_task="image", use_system_prompt="None", diff_guidance_scale=5.0)
    if instruct:
        generation = dict(sequence_template="instruct", bot_task="think_recaption", use_system_prompt="en_unified")
        generation |= dict(diff_guidance_scale=2.5, do_sample=True, temperature=0.6, top_k=1024, top_p=0.95)
    _write_json(
        folder / "generation_config.json", generation | dict(diff_infer_steps=50, flow_shift=3.0, drop_think=False)
    )
    _write_json(folder / "config.json", HUNYUAN | dict(auto_map=dict(AutoConfig="system_prompt.Config")))
    lines = ["raise SystemExit('remote code ran')", *(f"{name} = {value!r}" for name, value in SYSTEM_PROMPTS.items())]
    (folder / "system_prompt.py").write_text("\n".join(lines))
    weight_map = {}
    for number, (name, part) in enumerate(parts.items()):
        weights = _weights(part, lambda key, name=name: key if name == "transformer" else f"{name}.{key}")
        save_file(weights, folder / (shard := f"model-{number}-of-3.safetensors"))
        weight_map |= dict.fromkeys(weights, shard)
    _write_json(folder / "model.safetensors.index.json", dict(weight_map=weight_map))
    tags = ["boi", "eoi", "img", "cfg", "timestep", "joint_img_sep", "img_size_64"]
    tags += [end + tag for tag in ("think", "recaption", "answer") for end in ("", "/")]
    tags += [f"img_ratio_{index}" for index in range(37)]
    text.byte_tokenizer([f"<{tag}>" for tag in tags]).save_pretrained(folder)


def dreamid():
    config = {name: DreamIdCheckpoint(Path("nowhere")).config(name) | sizes for name, sizes in DREAMID.items()}
    return dict(
        transformer=dreamid_blocks.StoredNetwork(config["transformer"], 48, 20),
        text_encoder=tf.UMT5EncoderModel(tf.AutoConfig.for_model(**config["text_encoder"])).encoder,
        vae=df.AutoencoderKLWan(**config["vae"]),
        sound_vae=MMAudioAutoencoder(**config["sound_vae"]),
        vocoder=mmaudio.stored_vocoder(config["vocoder"]),
    )


def write_dreamid(parts, folder):
    """As upstream's download script lays the three repositories out."""
    _write_json(folder / OTHER_SIZES, DREAMID)
    for name in ("DreamID_Omni", "Wan2.2-TI2V-5B", "MMAudio/ext_weights"):
        (folder / name).mkdir(parents=True)
    checkpoint = DreamIdCheckpoint(folder).with_configs()
    text.t5(tf.UMT5EncoderModel)["tokenizer"].save_pretrained(checkpoint.path("tokenizer"))
    for name, part in parts.items():
        weights = _weights(
            part, lambda key, name=name: checkpoint.stored_names(name, key)[0].removeprefix("generator.")
        )
        if name == "transformer":
            save_file(weights, checkpoint.path(name))
        else:
            torch.save({"generator": weights} if name == "vocoder" else weights, checkpoint.path(name))
