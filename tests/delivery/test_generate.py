"""`impasto generate` with filters and --from, and the recipes of the docs."""

import os
import re
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from impasto.cli.generate import _place_lone_word
from impasto.cli.main import parse
from impasto.config.build import build_config
from impasto.delivery import Context, Delivery
from impasto.delivery.reading import read_record
from impasto.engine.engine import Engine
from impasto.request import Request
from tests.support.clips import as_video, sample_frames
from tests.support.loras import random_lora, save_lora
from tests.support.recipes import follow, section
from tests.support.requests import sample_picture
from tests.support.server import impasto

ROOT = Path(__file__).parents[2]


def generate(folder, *words):
    result = impasto("generate", *words, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("words", "model", "prompt"),
    [
        (["a cat"], None, "a cat"),
        ([""], None, ""),
        (["--steps", "3", "a cat", "-n", "2"], None, "a cat"),
        (["--steps", "3", "--", "-a cat"], None, "-a cat"),
        (["m", "a cat"], "m", "a cat"),
        (["m", "--steps", "3", "a cat"], "m", "a cat"),
        (["--seed=1", "m", "--steps", "3", "a cat"], "m", "a cat"),
        (["--from", "a.png"], None, None),
        (["--from", "a.png", "a cat"], None, "a cat"),
        (["demo", "--from", "a.png"], "demo", None),
        (["--from", "a.png", "/absent/model"], "/absent/model", None),
        (["m", "--from", "a.png", "a cat"], "m", "a cat"),
    ],
)
def test_the_model_and_the_prompt_are_told_apart(words, model, prompt):
    args = parse(["generate", *words])
    _place_lone_word(args)
    assert (args.model, args.prompt) == (model, prompt)


def test_a_missing_prompt_is_a_usage_error(capsys):
    args = parse(["generate"])
    with pytest.raises(SystemExit, match="2"):
        args.run(args)
    assert "required: PROMPT" in capsys.readouterr().err


@pytest.mark.slow
def test_the_recipe_for_embedded_settings(tmp_path):
    printed = follow(section("recipes.md", "Make a file again"), tmp_path)
    first, changed = (read_record(tmp_path / name) for name in ("first.png", "changed.png"))
    assert (tmp_path / "again.png").read_bytes() == (tmp_path / "first.png").read_bytes()
    assert changed == first.model_copy(update={"prompt": "a blue ring on a white background"})
    assert f"a red circle on a white background {first.seed} 4" in printed


@pytest.mark.slow
def test_the_recipes_for_filters(tmp_path):
    printed = follow(section("recipes.md", "Refuse prompts and mark pictures"), tmp_path)
    printed += follow(section("recipes.md", "Sign your pictures"), tmp_path)
    assert (np.asarray(Image.open(tmp_path / "marked.png"))[-4:] == (255, 0, 255)).all()
    assert "impasto: crosses are not drawn here" in printed
    assert not (tmp_path / "refused.png").exists()
    assert printed.endswith("Valid\n")
    assert read_record(tmp_path / "signed.png").prompt == "a red circle on a white background"


@pytest.mark.slow
def test_one_of_several_edits_with_adapters_is_made_again_in_another_folder(checkpoint, stock, tmp_path):
    for seed, name in enumerate(("merged", "ink")):
        save_lora(random_lora(stock("qwen-image").pipe, seed=seed), tmp_path / f"{name}.safetensors")
    sample_picture().save(tmp_path / "input.png")
    flags = ["--lora-path=merged.safetensors", "--lora-scale=0.5", "--lora=ink.safetensors:0.7", "--hf-token=hf_secret"]
    flags += ["--cache-backend=step_cache", "--cache-config.threshold=9", "--dtype=bfloat16", "--image=input.png"]
    flags += ["--max-num-seqs=1"]  # a shared step rounds differently on some processors
    model = os.path.relpath(checkpoint("qwen-image"), tmp_path)
    generate(tmp_path, model, "a cat", *flags, "--steps=10", "-n", "2", "-o", "cat.webp")
    original = (tmp_path / "cat_1.webp").read_bytes()
    assert b"hf_secret" not in original

    (elsewhere := tmp_path / "elsewhere").mkdir()
    assert "give 1 --image" in impasto("generate", "--from=../cat_1.webp", cwd=elsewhere).stderr
    result = generate(elsewhere, "--from=../cat_1.webp", "--image=../input.png", "-o", "again.webp")
    assert "differ" not in result.stderr
    assert (elsewhere / "again.webp").read_bytes() == original

    shutil.copy(tmp_path / "merged.safetensors", tmp_path / "ink.safetensors")
    result = generate(elsewhere, "--from=../cat_1.webp", "--image=../input.png", "--no-embed-settings")
    assert "No adapter has the weights that 'ink.safetensors' had" in result.stderr
    assert "holds no settings" in impasto("generate", "--from=out.png", cwd=elsewhere).stderr


@pytest.mark.slow
def test_a_clip_is_made_again_and_not_overwritten(checkpoint, tmp_path):
    (tmp_path / "input.mp4").write_bytes(as_video(sample_frames()))
    generate(tmp_path, checkpoint("wan21"), "a cat", "--steps=2", "--video=input.mp4")
    again = ["--from=out.mp4", "--video=input.mp4"]
    assert "would replace 'out.mp4'" in impasto("generate", *again, cwd=tmp_path).stderr
    generate(tmp_path, *again, "-o", "again.mp4")
    assert (tmp_path / "again.mp4").read_bytes() == (tmp_path / "out.mp4").read_bytes()


@pytest.mark.slow
def test_a_servers_file_names_no_folder_and_is_made_again_with_the_model(checkpoint, stock, tmp_path):
    model = checkpoint("qwen-image")
    merged = save_lora(random_lora(stock("qwen-image").pipe), tmp_path / "merged.safetensors")
    save_lora(random_lora(stock("qwen-image").pipe, seed=1), tmp_path / "loras" / "ink.safetensors")
    weights = {"vae": str(model / "vae")}
    config = build_config(model=model, lora_path=merged, lora_scale=0.5, lora_dir=tmp_path / "loras")
    request = Request("a cat", dict(width=64, height=48, num_inference_steps=2, lora={"name": "ink", "scale": 0.7}))
    delivery = Delivery.load(embeds_settings=True)
    with closing(Engine(config.model_copy(update={"component_paths": weights}))) as engine:
        prepared = engine.prepare(request)
        origin = delivery.origin(engine, request, prepared, Context(str(model), "acme"))
        (output,) = engine.submit(prepared).result().outputs
    (tmp_path / "served.png").write_bytes(delivery.still(output.data, origin, output.seed))
    assert not re.search("/|acme", origin.note(output.seed))

    words = ["--from=served.png"]
    for wanted, word in [
        ("MODEL", model),
        ("--component-paths.vae", f"--component-paths.vae={model / 'vae'}"),
        ("--lora-path", "--lora-path=merged.safetensors"),
        ("--lora-dir", "--lora-dir=loras"),
    ]:
        assert impasto("generate", *words, cwd=tmp_path).stderr.strip().endswith(wanted)
        words.append(word)
    generate(tmp_path, *words)
    assert np.array_equal(Image.open(tmp_path / "out.png"), output.data)


@pytest.mark.slow
def test_a_refused_output_leaves_no_file_of_its_request(tmp_path):
    flags = ["--steps=1", "-n", "2", "--filter=tests.delivery.samples:RefusesTheSecondPicture"]
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = impasto("generate", "a ring", *flags, cwd=tmp_path, env={"PYTHONPATH": paths})
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "impasto: one is enough")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_filter_that_changes_a_recorded_prompt_again_gets_a_warning(tmp_path):
    flags = ["--enforce-eager", "--filter=tests.support.house_filter:check", "-o"]
    assert impasto("generate", "a ring", "--steps=1", *flags, tmp_path / "first.png").returncode == 0
    again = impasto("generate", "--from", tmp_path / "first.png", *flags, tmp_path / "again.png")
    assert (again.returncode, "changed the file's prompt" in again.stderr) == (0, True)
