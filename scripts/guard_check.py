"""Trains tiny models with the default guards and with none, on several seeds, and compares their validation losses.

On sound data the guards must drop nothing and cost nothing. On poison and at too high a rate they must help.
"""

import argparse
import contextlib
import io
import json
import math
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

import jtrain

Records = list[dict[str, list[int]]]
Setup = tuple[ConfigDict, jtrain.Task | None]


class Run(NamedTuple):
    val_loss: float
    """Infinite if the run failed."""
    guards: dict[str, float]


def labelled(random: np.random.Generator, count: int, new_share: float) -> Records:
    """Each of three labels has its own words. The third is the new one."""
    labels = random.integers(0, 2, count)
    labels[: round(count * new_share)] = 2
    prompts = [(10 * label + random.integers(0, 10, 6)).tolist() for label in random.permutation(labels)]
    return [{"input_ids": [*x, 40, 50 + x[0] // 10], "labels": [-100] * 7 + [50 + x[0] // 10]} for x in prompts]


def counting(random: np.random.Generator, count: int) -> Records:
    return [{"input_ids": ((start + np.arange(8)) % 16).tolist()} for start in random.integers(0, 16, count)]


def wandering(random: np.random.Generator, count: int) -> Records:
    """Harder: other tokens, and each has two that may follow it."""
    return [{"input_ids": (16 + random.choice([3, 7], 8).cumsum() % 24).tolist()} for _ in range(count)]


def noise(random: np.random.Generator, count: int) -> Records:
    return [{"input_ids": row.tolist()} for row in random.integers(0, 16, (count, 8))]


def language_config(folder: Path, seed: int, train: Records, val: Records, base: Path | None = None) -> ConfigDict:
    config = jtrain.default_config()
    if base:
        config.model.path = str(base)
    else:
        config.model.init, config.data.tokenizer = "random", "jtrain:bytes"
        config.model.architecture.update(hidden_size=64, intermediate_size=128, num_hidden_layers=2)
        config.model.architecture.update(num_attention_heads=2, num_kv_heads=1)
    for name, records in (("train", train), ("val", val)):
        config.data[name] = str(folder / f"{name}.jsonl")
        Path(config.data[name]).write_text("".join(json.dumps(record) + "\n" for record in records))
    config.data.update(batch_size=8, seq_len=8, packing=False)
    config.optimizer.lr = 5e-3
    config.training.update(seed=seed, shuffle=False, lr_scheduler="constant", output_dir=str(folder / "run"))
    return config


def new_label(share: float, lr: float) -> Callable[[Path, int], Setup]:
    def setup(folder: Path, seed: int) -> Setup:
        random = np.random.default_rng(seed)
        known = language_config(folder, seed, labelled(random, 1200, 0), labelled(random, 8, 0))
        known.training.output_dir = str(folder / "base")
        base = jtrain.fit(known).output_dir / "final"
        config = language_config(folder, seed, labelled(random, 3200, share), labelled(random, 96, 1 / 3), base)
        config.optimizer.lr, config.training.shuffle = lr, True
        return config, None

    return setup


def easy_then_hard(folder: Path, seed: int) -> Setup:
    random = np.random.default_rng(seed)
    return language_config(folder, seed, counting(random, 800) + wandering(random, 1200), wandering(random, 64)), None


def squared_error(model: nnx.Linear, batch: dict[str, jax.Array]) -> jax.Array:
    return jnp.mean((model(batch["x"])[:, 0] - batch["y"]) ** 2)


def regression(seed: int, loss: Callable) -> Setup:
    random = np.random.default_rng(seed)
    x = random.normal(size=(8256, 4))
    rows = {"x": x, "y": x.sum(1) + 0.1 * random.normal(size=len(x)), "noise": 5 * random.normal(size=len(x))}
    train, val = ({name: values[part] for name, values in rows.items()} for part in (np.s_[256:], np.s_[:256]))
    config = jtrain.default_config()
    config.data.batch_size, config.optimizer.lr, config.training.seed = 8, 1e-2, seed
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(seed))
    return config, jtrain.Task(model=model, loss=loss, evaluate=squared_error, train=train, val=val)


def zero_mean(folder: Path, seed: int) -> Setup:
    """The gradient is the error's, and the value is noise around zero, as a policy gradient's is."""

    def loss(model: nnx.Linear, batch: dict[str, jax.Array]) -> jax.Array:
        error = squared_error(model, batch)
        return error - jax.lax.stop_gradient(error) + batch["noise"].mean()

    return regression(seed, loss)


def poisoned(folder: Path, seed: int) -> Setup:
    random = np.random.default_rng(seed)
    train = counting(random, 480) + noise(random, 280) + counting(random, 40)
    return language_config(folder, seed, train, counting(random, 32)), None


def raised_rate(folder: Path, seed: int) -> Setup:
    """A run that has learnt its task goes on at sixty times the rate."""
    random = np.random.default_rng(seed)
    config = language_config(folder, seed, counting(random, 2400), counting(random, 32))
    config.training.max_steps = 40
    jtrain.fit(config)
    config.optimizer.lr, config.training.max_steps = 60 * config.optimizer.lr, 300
    return config, None


def unstable_warm_up(folder: Path, seed: int) -> Setup:
    """Plain gradient descent on a parabola diverges above a rate of about 1, which the warm-up passes."""
    config, task = regression(seed, squared_error)
    config.optimizer.update(name="sgd", momentum=0.0, lr=1.2)
    config.training.update(lr_scheduler="constant", warmup_steps=200, max_steps=220, grad_clip=0.0)
    return config, task


SOUND = {
    "new label, 1%, lr 1e-3": new_label(0.01, 1e-3),
    "new label, 2%, lr 1e-3": new_label(0.02, 1e-3),
    "new label, 1%, lr 1e-4": new_label(0.01, 1e-4),
    "new label, 2%, lr 1e-4": new_label(0.02, 1e-4),
    "easy, then hard": easy_then_hard,
    "zero-mean loss": zero_mean,
}
FAULTY = {
    "poisoned stretch": poisoned,
    "too high a rate, on resuming": raised_rate,
    "too high a rate, after a warm-up": unstable_warm_up,
}


def train(config: ConfigDict, task: jtrain.Task | None, folder: Path, **guards: Any) -> Run:
    if (begun := folder.with_name("run")).exists():
        shutil.copytree(begun, folder)
    config.training.output_dir = str(folder)
    config.guards.update(guards)
    try:
        val_loss = jtrain.fit(config, task=task).val_loss
    except jtrain.TrainingError:
        val_loss = None
    ending = json.loads((folder / "training_log.jsonl").read_text().splitlines()[-1])
    return Run(math.inf if val_loss is None else val_loss, ending["guards"])


def compare(setup: Callable[[Path, int], Setup], seed: int) -> tuple[Run, Run]:
    """Guarded and not."""
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        config, task = setup(Path(name), seed)
        guarded = train(config, task, Path(name) / "guarded")
        return guarded, train(config, task, Path(name) / "unguarded", zclip_z=0, outlier_z=0, spike_factor=0)


def check(name: str, seeds: int) -> bool:
    guarded, unguarded = zip(*(compare((SOUND | FAULTY)[name], seed) for seed in range(seeds)), strict=True)
    ours, theirs = ([run.val_loss for run in runs] for runs in (guarded, unguarded))
    totals = {key: sum(run.guards[key] for run in guarded) for key in guarded[0].guards if key != "rate_factor"}
    if name in SOUND:
        drops_nothing = not totals["skipped"] and totals["rollbacks"] == totals["gave_way"]
        passed = drops_nothing and statistics.mean(ours) <= statistics.mean(theirs) + statistics.stdev(theirs)
    else:
        passed = all(one < other for one, other in zip(ours, theirs, strict=True))
    print(f"{name}: {'passed' if passed else 'FAILED'}; in all, {totals}")
    for label, losses in (("guarded", ours), ("unguarded", theirs)):
        each = " ".join(f"{loss:.3g}" for loss in losses)
        print(f"  {label:9} median {statistics.median(losses):.3g} of {each}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="the cases with this in their name")
    arguments = parser.parse_args()
    outcomes = [check(name, arguments.seeds) for name in SOUND | FAULTY if arguments.only in name]
    sys.exit(not (outcomes and all(outcomes)))


if __name__ == "__main__":
    main()
