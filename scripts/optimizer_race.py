"""Tunes AdamW and Muon alike on a small pretraining run, and finds how soon the better reaches the other's loss.

Each gets the same search: the schedule, then the learning rate, then the weight decay. The winners are then repeated
with seeds that the search did not see. Finished runs in the folder are not repeated.
"""

import argparse
import contextlib
import functools
import io
import os
import statistics
from pathlib import Path
from typing import NamedTuple

import jtrain

STEPS, SHORTER = 400, (0.5, 0.625, 0.75)
RATES = 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3
SEARCH = ("schedule", ("cosine", "wsd")), ("lr", RATES), ("weight_decay", (0.1, 0.0))
NEW_SEEDS = (1, 2, 3)


class Recipe(NamedTuple):
    optimizer: str
    lr: float = 1e-3
    schedule: str = "cosine"
    weight_decay: float = 0.1
    steps: int = STEPS
    seed: int = 0


def validation_loss(recipe: Recipe, folder: Path) -> float:
    config = jtrain.load_config(Path(__file__).parents[1] / "configs" / "tiny.py")
    config.data.update(train=str(folder / "train.txt"), val=str(folder / "val.txt"), batch_size=16, seq_len=128)
    config.optimizer.update(name=recipe.optimizer, lr=recipe.lr, weight_decay=recipe.weight_decay)
    config.training.update(max_steps=recipe.steps, lr_scheduler=recipe.schedule, seed=recipe.seed)
    config.training.output_dir = str(folder / "-".join(map(str, recipe)))
    with contextlib.redirect_stdout(io.StringIO()):
        jtrain.fit(config)
        loss = jtrain.load(config.training.output_dir).evaluate().loss
    print(f"  {recipe}: {loss:.4f}", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as input.txt of karpathy/char-rnn's tinyshakespeare")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder, text = arguments.folder, arguments.text.read_text(encoding="utf-8")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["JTRAIN_HOME"] = str(folder)
    held_out = len(text) // 20
    (folder / "train.txt").write_text(text[:-held_out], encoding="utf-8")
    (folder / "val.txt").write_text(text[-held_out:], encoding="utf-8")
    loss_of = functools.cache(functools.partial(validation_loss, folder=folder))

    def repeated(recipe: Recipe) -> float:
        losses = [loss_of(recipe._replace(seed=seed)) for seed in NEW_SEEDS]
        print(f"{recipe[:-1]}: {statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})", flush=True)
        return statistics.mean(losses)

    tuned = {}
    for optimizer in ("adamw", "muon"):
        best = Recipe(optimizer)
        for field, values in SEARCH:
            best = min((best._replace(**{field: value}) for value in values), key=loss_of)
        tuned[best] = repeated(best)
    better, worse = sorted(tuned, key=tuned.__getitem__)
    shorter = (better._replace(steps=round(share * STEPS)) for share in SHORTER)
    enough = next((recipe for recipe in shorter if repeated(recipe) <= tuned[worse]), better)
    print(f"{better.optimizer} needs {enough.steps} steps for the loss that {worse.optimizer} has after {STEPS}.")


if __name__ == "__main__":
    main()
