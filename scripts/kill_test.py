"""Kills a tiny run at random moments, and checks that it still ends exactly as an unbroken one."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from orbax.checkpoint import v1 as ocp

from jtrain.events import read_events

CONFIG = Path(__file__).parents[1] / "configs" / "tiny.py"
SMALLER = ("model.architecture.hidden_size=32", "model.architecture.intermediate_size=64", "data.batch_size=2")
INTERVALS = ("training.save_interval=20", "training.eval_interval=40", "training.max_checkpoints=1")
# With an odd interval, every other checkpoint lies between the two iterations of a rollout.
GRPO = (
    *("objective.name=grpo", f"objective.rewards={__file__}:checksum", "objective.iterations=2", "objective.beta=0.05"),
    *("generation.max_new_tokens=24", "evaluation.max_records=8", "training.save_interval=15"),
)
STEPS_PER_KILL = 60


def checksum(completion_ids: list[list[int]]) -> list[int]:
    """A reward that cannot be learnt, so that every step has a gradient, and that any wrong token changes."""
    return [sum(ids) % 101 for ids in completion_ids]


def start(folder: Path, steps: int, more_keys: Sequence[str]) -> subprocess.Popen:
    keys = [*SMALLER, *INTERVALS, *more_keys, f"training.max_steps={steps}", f"training.output_dir={folder}"]
    keys = list({key.partition("=")[0]: key for key in keys}.values())
    command = [sys.executable, "-m", "jtrain.main", f"--config={CONFIG}", *(f"--config.{key}" for key in keys)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def read_log(folder: Path, start: int = 0) -> bytes:
    log = folder / "training_log.jsonl"
    return log.read_bytes()[start:] if log.exists() else b""


def newest_step(folder: Path) -> int:
    return max((int(path.name) for path in folder.glob("checkpoints/[0-9]*")), default=0)


def is_saving(folder: Path) -> bool:
    return any(folder.glob("checkpoints/.*.partial"))


def kill_once(folder: Path, steps: int, keys: Sequence[str], rng: random.Random, aim_at_save: bool) -> bool:
    """Starts the run and kills it. Returns whether that cut a save short."""
    # Most tries get as far as a new checkpoint, so that the run moves on; the rest repeat old steps.
    wanted_step = newest_step(folder) + (1 if rng.random() < 0.8 else 0)
    log_size = len(read_log(folder))
    process = start(folder, steps, keys)
    while (
        newest_step(folder) < wanted_step
        or b'"type": "step"' not in read_log(folder, log_size)
        or (aim_at_save and not is_saving(folder))
    ):
        if process.poll() is not None:
            sys.exit(f"The run ended by itself, with status {process.returncode}.")
        time.sleep(0.01)
    time.sleep(rng.uniform(0, 0.1))
    process.kill()
    process.wait()
    return is_saving(folder)


def end_state(folder: Path, steps: int, keys: Sequence[str]) -> dict[str, bytes]:
    """Trains to the end, and returns the bytes of the last checkpoint's arrays and of the exported models."""
    if start(folder, steps, keys).wait():
        sys.exit(f"The run in {folder} failed.")
    warnings.filterwarnings("ignore", "Sharding info")
    arrays = ocp.load(folder / "checkpoints" / str(steps) / "arrays")
    exported = {name: (folder / name / "model.safetensors").read_bytes() for name in ("final", "best")}
    return {name: np.asarray(array).tobytes() for name, array in arrays.items()} | exported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grpo", action="store_true", help="train with GRPO instead of the cross-entropy")
    arguments = parser.parse_args()
    keys = GRPO if arguments.grpo else ()
    rng, steps = random.Random(arguments.seed), STEPS_PER_KILL * arguments.kills
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["JTRAIN_HOME"] = temporary
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{temporary}/compiled")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        expected, folder = end_state(Path(temporary, "unbroken"), steps, keys), Path(temporary, "killed")
        cut_saves = sum(
            kill_once(folder, steps, keys, rng, aim_at_save=kill % 2 == 0) for kill in range(arguments.kills)
        )
        actual = end_state(folder, steps, keys)
        differing = [name for name in expected if actual[name] != expected[name]]
        resumes = sum(event["type"] == "resume" for event in read_events(folder / "training_log.jsonl"))
        print(f"{arguments.kills} kills, {cut_saves} during a save, {resumes} resumes.")
    print(f"{len(differing)} of {len(expected)} arrays and files differ from the unbroken run's.", *differing)
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
