"""Train the demo model on shapes that it draws itself: `python -m training.train FOLDER`."""

import argparse
import copy
import json
import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from impasto.accel.single_frame import use_frame_convolutions
from training import parts
from training.optimizer import fit
from training.shapes import PHRASINGS, Scene, draw, random_scene

SMALL, FULL = 64, 128  # sides in pixels
SHIFT = 3.0


def pictures(scenes: list[Scene], height: int, width: int, rng: random.Random, variety: float = 1.0) -> Tensor:
    """(batch, 3, 1, height, width), from -1 to 1."""
    pixels = torch.from_numpy(np.stack([draw(scene, height, width, rng, variety) for scene in scenes]))
    return (pixels / 127.5 - 1).permute(0, 3, 1, 2).unsqueeze(2)


def encode(vae: Any, pixels: Tensor) -> Tensor:
    return vae.quant_conv(vae.encoder(pixels))[:, : parts.LATENT_CHANNELS]


def train_vae(steps: int, rng: random.Random) -> Any:
    flat = parts.new_vae()
    use_frame_convolutions(flat)
    for coder in (flat.encoder, flat.decoder):  # without attention it is a convolution, good at any size
        attention = coder.mid_block.attentions[0].requires_grad_(False)
        attention.proj.weight.zero_()
        attention.proj.bias.zero_()

    def loss(progress: float) -> Tensor:
        side, count = rng.choice([(SMALL, 6), (SMALL, 6), (96, 3), (FULL, 2)] if progress > 0.6 else [(48, 10)])
        pixels = pictures([random_scene(rng) for _ in range(count)], side, side, rng)
        latents = encode(flat, pixels)
        # Noise and a pull towards zero keep the latents smooth, so the decoder forgives the transformer's errors.
        error = flat.decoder(flat.post_quant_conv(latents + 0.15 * torch.randn_like(latents))) - pixels
        return error.abs().mean() + 4 * error.square().mean() + 0.01 * latents.square().mean()

    fit(flat, loss, steps, 4e-3, muon=lambda name: "conv" in name or "resample" in name)

    vae = parts.new_vae()
    with torch.no_grad():
        for name, weight in vae.named_parameters():
            trained = flat.get_parameter(name)
            if weight.shape == trained.shape:
                weight.copy_(trained)
            else:  # a causal 3D kernel, of which only the last frame meets a picture
                weight.zero_()[:, :, -1].copy_(trained)
        vae.quant_conv.bias[parts.LATENT_CHANNELS :] = -20  # log variance: the encoder is deterministic
        latents = encode(flat, pictures([random_scene(rng) for _ in range(256)], 96, 96, rng))
    mean = latents.mean((0, 2, 3, 4))
    spread = latents.var((0, 2, 3, 4)).mean().sqrt()
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=[spread.item()] * parts.LATENT_CHANNELS)
    return vae


class FlowMatching:
    """The denoiser's loss, on pictures whose size and place vary by `variety`."""

    def __init__(self, pipe: Any, variety: float, rng: random.Random) -> None:
        self.pipe = pipe
        self.variety = variety
        self.rng = rng
        self.flat_vae = copy.deepcopy(pipe.vae)
        use_frame_convolutions(self.flat_vae)
        self.pools: dict[tuple[int, int], list[tuple[Scene, Tensor]]] = {}

    @torch.no_grad()
    def examples(self, height: int, width: int, count: int) -> list[tuple[Scene, Tensor]]:
        """Encoding costs as much as training, so a picture is used several times."""
        pool = self.pools.setdefault((height, width), [])
        config = self.pipe.vae.config
        scenes = [random_scene(self.rng) for _ in range(count if len(pool) < 1000 else count // 8)]
        latents = encode(self.flat_vae, pictures(scenes, height, width, self.rng, self.variety))
        latents = (latents - torch.tensor(config.latents_mean).view(-1, 1, 1, 1)) / config.latents_std[0]
        tokens = self.pipe._pack_latents(latents.contiguous(), len(scenes), config.z_dim, height // 8, width // 8)
        pool.extend(zip(scenes, tokens, strict=True))
        return self.rng.sample(pool, count)

    def loss(self, sizes: list[tuple[int, int]], embed: Callable[[list[str]], tuple[Tensor, Tensor | None]]) -> Tensor:
        height, width = self.rng.choice(sizes)
        batch = self.examples(height, width, 32 if height == SMALL else 16)
        phrasing = self.rng.choice([*PHRASINGS, *[PHRASINGS[0]] * 3])
        text, mask = embed([scene.prompt(phrasing) if self.rng.random() > 0.1 else "" for scene, _ in batch])
        clean = torch.stack([tokens for _, tokens in batch])
        # Shape and colour are settled at high noise, so that is where most samples go.
        sigma = torch.sigmoid(1.2 + 1.4 * torch.randn(len(batch)))
        noise = torch.randn_like(clean)
        velocity = self.pipe.transformer(
            hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
            timestep=sigma,
            encoder_hidden_states=text,
            encoder_hidden_states_mask=mask,
            img_shapes=[[(1, height // 16, width // 16)]],
        ).sample
        return F.mse_loss(velocity, noise - clean)


def train_words(vae: Any, steps: int) -> Any:
    """The transformer and the text encoder together, from small pictures up."""
    tokenizer = parts.new_tokenizer()
    pipe = diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT),
        vae=vae,
        text_encoder=parts.new_text_encoder(tokenizer),
        tokenizer=tokenizer,
        transformer=parts.new_transformer(),
    )
    task = FlowMatching(pipe, 1.0, random.Random(1))
    larger = [(96, 96), (96, FULL), (FULL, 96), *[(FULL, FULL)] * 5]

    def loss(progress: float) -> Tensor:
        sizes = [(SMALL, SMALL), *larger] if progress > 0.25 else [(SMALL, SMALL)]
        return task.loss(sizes, pipe.encode_prompt)

    model = torch.nn.ModuleList([pipe.transformer, pipe.text_encoder.model.language_model])
    fit(model, loss, steps, 3e-3, muon=lambda name: ".attn." in name or ".img_mlp." in name)
    return pipe


def train_outlines(pipe: Any, steps: int) -> None:
    """The transformer alone, at full size and on nearly centred shapes, which so small a model can draw cleanly."""
    task = FlowMatching(pipe, 0.3, random.Random(2))
    embed_one = cache(torch.no_grad()(lambda prompt: pipe.encode_prompt(prompt)[0][0]))

    def embed(prompts: list[str]) -> tuple[Tensor, Tensor]:
        texts = [embed_one(prompt) for prompt in prompts]
        masks = [torch.ones(len(text), dtype=torch.bool) for text in texts]
        return pad_sequence(texts, batch_first=True), pad_sequence(masks, batch_first=True)

    def loss(progress: float) -> Tensor:
        return task.loss([(FULL, FULL)], embed)

    fit(pipe.transformer, loss, steps, 4e-3, muon=lambda name: ".attn." in name or ".img_mlp." in name)


def train(folder: Path, vae_steps: int, word_steps: int, outline_steps: int) -> None:
    if not (folder / "vae").exists():
        torch.manual_seed(0)
        train_vae(vae_steps, random.Random(0)).bfloat16().save_pretrained(folder / "vae")
    if not (folder / "transformer").exists():
        vae = diffusers.AutoencoderKLQwenImage.from_pretrained(folder / "vae")
        torch.manual_seed(1)
        save(train_words(vae, word_steps), folder)
    pipe = diffusers.QwenImagePipeline.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(2)
    train_outlines(pipe, outline_steps)
    save(pipe, folder)


def save(pipe: Any, folder: Path) -> None:
    pipe.to(torch.bfloat16).save_pretrained(folder)
    for path in (*folder.rglob("*config.json"), folder / "model_index.json"):
        config = json.loads(path.read_text())
        config.pop("_name_or_path", None)  # where it was trained
        path.write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="an empty folder; or one with earlier stages, which are kept")
    parser.add_argument("--steps", type=int, nargs=3, default=[2000, 4000, 4000], metavar=("VAE", "WORDS", "OUTLINES"))
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    train(args.output, *args.steps)


if __name__ == "__main__":
    main()
