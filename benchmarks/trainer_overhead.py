"""`locality train` in its steady state, against a bare loop over ready tensors. Their steps alternate."""

import argparse
import copy
import tempfile
from typing import Any

import torch
from transformers import TrainerCallback

from modeling_locality.commands.recipes.arguments import training_arguments
from modeling_locality.commands.recipes.recipe import Recipe
from modeling_locality.core.devices import keep_freed_memory

from .measure import DEVICE, Times, clock, print_hardware, ratio

WARM_UP = 4  # steps; by then the training images are all in the cache


class Alternate(TrainerCallback):
    def __init__(self, model: Any, batch: dict[str, torch.Tensor]) -> None:
        self.model = copy.deepcopy(model).to(DEVICE).train()
        self.batch = {name: tensor.to(DEVICE) for name, tensor in batch.items()}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.times: Times = {"trainer": [], "bare": []}
        self.resumed = clock()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        paused = clock()
        self.model(**self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if state.global_step > WARM_UP:
            self.times["trainer"].append(paused - self.resumed)
            self.times["bare"].append(clock() - paused)
        self.resumed = clock()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="uoft-cs/cifar100")
    parser.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    keep_freed_memory()
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        overrides = {
            "data": options.data,
            "output_dir": folder,
            "max_steps": WARM_UP + options.steps,
            "disable_tqdm": True,
        }
        overrides |= {
            "max_train_samples": 128 * WARM_UP,
            "max_eval_samples": 1,
            "eval_strategy": "no",
            "save_strategy": "no",
        }
        recipe = Recipe.load("cifar100/modern", overrides)
        settings = recipe.parse()
        args = training_arguments(settings, recipe.task)
        setup = recipe.task.set_up(settings, args)
        rows: Any = setup.data.rows["train"]
        alternate = Alternate(setup.model, setup.collator.training_batch([rows[index] for index in range(128)]))
        setup.trainer_class(setup.model, args, setup.collator, rows, callbacks=[alternate]).train()
    print(f"rate of locality train / a bare loop = {ratio(alternate.times, 'bare', 'trainer')}")


if __name__ == "__main__":
    main()
