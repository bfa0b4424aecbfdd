import numpy as np
import pytest
from PIL import Image

from modeling_locality.commands.recipes.files import locate, shipped_names
from modeling_locality.commands.recipes.recipe import Recipe
from tests.support.files import noise, read_json, write_parquet
from tests.support.models import save, tiny

RECIPES = [name for name in shipped_names() if not name.startswith("studies/")]


@pytest.mark.parametrize("name", shipped_names())
def test_each_opens_with_its_command(name):
    first = locate(name)[0].read_text().splitlines()[0]
    assert first.startswith("# ") and f" {name}" in first


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_each_runs_for_two_steps_at_its_own_size(name, blank_plots, cli, tmp_path):
    recipe = Recipe.load(name)
    size = {"cifar": (32, 32), "tiny-": (64, 64)}.get(name.removeprefix("dino/")[:5], (40, 56))
    images = [noise(0, size), noise(1, size).convert("L")]
    masks = [Image.fromarray(np.random.default_rng(0).integers(4, size=size, dtype=np.uint8))] * 2
    for split in ("train", "valid"):
        targets = {"annotation": masks} if recipe.value("task") == "segmentation" else {"label": [0, 1]}
        write_parquet(tmp_path / f"data/{split}.parquet", {"image": images, **targets}, {"label": ["a", "b"]})
    flags = [
        "--max_steps",
        2,
        "--per_device_train_batch_size",
        1,
        "--dataloader_num_workers",
        0,
        "--locality_images",
        1,
    ]
    flags += ["--save_strategy", "no", "--eval_strategy", "no"]
    if name.startswith(("segmentation", "classification")):
        flags += ["--model", save(tiny(patch_size=16, image_size=32), tmp_path / "model")]
    cli("train", name, "--data", tmp_path / "data", "--output_dir", tmp_path / "run", *flags)
    (tmp_path / "run/model.safetensors").unlink()
    assert read_json(tmp_path / "run/trainer_state.json")["global_step"] == 2
    assert np.isfinite(read_json(tmp_path / "run/all_results.json")["train_loss"])
