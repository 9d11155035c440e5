"""Random sequences of what a user does to a run, and what must hold after each. `--sequences=N` runs more of them."""

import contextlib
import hashlib
import json
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import support

import jtrain
from jtrain.main import main
from jtrain.run import model_folders
from jtrain.run.checkpoints import Checkpoint, Checkpoints
from jtrain.run.model_folders import recover

ACTIONS_IN_A_SEQUENCE = 9
CHOICES = {
    "optimizer__lr": (1e-2, 0.3),  # the second makes the model worse
    "training__max_checkpoints": (0, 1, 2),
    "training__keep_interval": (0, 2),
    "training__save_interval": (1, 2),
}


def sha(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def killed_at(change, folder):
    """Leaves `folder` as it was just before that rename or deletion in it, from whichever thread."""
    frozen, lock, left = folder.with_name("frozen"), threading.RLock(), [change]

    def counting(function):
        def call(path, *arguments, **options):
            with lock:
                if str(path).startswith(str(folder)) and not str(path).endswith(("-journal", "-wal", "-shm")):
                    left[0] -= 1
                    if left[0] == 0:
                        with contextlib.suppress(shutil.Error):  # TensorStore's own temporary files come and go
                            shutil.copytree(folder, frozen, symlinks=True)
                return function(path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, counting(getattr(os, name)))
        yield
    if frozen.exists():
        shutil.rmtree(folder)
        frozen.rename(folder)


class User:
    def __init__(self, base, data, folder, seed):
        self.random, self.folder, self.run = random.Random(seed), folder, folder / ("[1] run" if seed % 3 else "run")
        self.base, self.data, self.is_lora = base, data, bool(seed % 2)
        self.keys = {name: self.random.choice(values) for name, values in CHOICES.items()}
        self.keys |= {"training__max_steps": 2, "training__allow_changed_inputs": True, "tracking__tensorboard": False}
        self.keys |= {"lora__rank": 2, "lora__alpha": 4} if self.is_lora else {}
        self.change_validation_data()
        self.own_files, self.damaged, self.alphas = {}, set(), {}
        self.best, self.saved, self.lasting = None, {}, set()

    def fit(self, hooks=()):
        config = support.make_config(self.base, self.data, self.run, **self.keys)
        try:
            result = jtrain.fit(config, hooks=hooks)
        except jtrain.UserError as error:
            has_lost_all = any(name[0].isdigit() for name in self.damaged) and not self.saved
            assert "has no step left" in str(error) or has_lost_all, error
            return
        if result.status == "complete":
            assert result.facts["config"]["optimizer"]["lr"] == config.optimizer.lr
            support.assert_same_tensors(support.read_tensors(self.run / "final"), result.weights)

    def resume(self):
        self.fit()

    def train(self, hooks=()):
        self.keys["training__max_steps"] += 2
        self.fit(hooks)

    def stop(self):
        self.train([lambda event: signal.raise_signal(signal.SIGTERM) if event["type"] == "step" else None])

    def kill(self):
        with killed_at(self.random.randint(1, 60), self.run):
            self.train()

    def change_key(self):
        choices = CHOICES | ({"lora__alpha": (4, 16)} if self.is_lora else {})
        name = self.random.choice(["lora__alpha"] * 2 * self.is_lora + [*choices])
        self.keys[name] = self.random.choice([value for value in choices[name] if value != self.keys[name]])

    def change_validation_data(self):
        count = self.random.randint(1, 4)
        self.keys["data__val"] = support.write_jsonl(self.folder / f"{count}.jsonl", support.ragged_records(count, 1))

    def add_file(self):
        places = [self.run / name for name in ("", "final", "best", "assets", "checkpoints")]
        places += self.run.glob("checkpoints/[0-9]*")
        if places := sorted(place for place in places if place.is_dir()):
            name = self.random.choice(["model.gguf", "notes/1.txt", "README.md", "7/notes.txt"])
            path = self.random.choice(places) / name
            if not any(sha(old) in self.own_files for old in [path] if old.exists()):
                path.parent.mkdir(exist_ok=True)
                path.write_text(f"the user's file number {len(self.own_files)}")
                self.own_files[sha(path)] = path

    def damage(self):
        folders = [*self.run.glob("checkpoints/[0-9]*"), self.run / "final", self.run / "best"]
        folder = self.random.choice(sorted(folders))
        ours = [path for path in files_in(folder) if sha(path) not in self.own_files and path.stat().st_size]
        if ours := [path for path in ours if "/." not in str(path.relative_to(self.run))]:
            weights = [path for path in ours if path.suffix == ".safetensors"]
            path, kind = self.random.choice(ours + 4 * weights), self.random.choice(["lost", "cut", "flipped"])
            self.damaged.add(folder.name)
            self.saved.pop(folder.name, None)
            self.lasting.discard(folder.name)
            self.best = None if folder.name == "best" else self.best
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= 0x80
            path.unlink()
            if kind != "lost":
                path.write_bytes(content[: len(content) // 2] if kind == "cut" else content)

    def export(self):
        is_best, out = self.random.random() < 0.3, self.folder / "export"
        shutil.rmtree(out, ignore_errors=True)
        status = main(["export", str(self.run), str(out), *["--best"] * is_best])
        if not self.saved or (is_best and not self.best):
            assert status in (0, 2)
        elif is_best:
            assert status == 0
            support.assert_same_tensors(support.read_tensors(out), support.read_tensors(self.run / "best"))
        else:
            assert status == 0
            step = max(self.saved, key=int)
            assert json.loads((out / "jtrain.json").read_text())["step"] == int(step)
            if self.is_lora:
                assert json.loads((out / "adapter_config.json").read_text())["lora_alpha"] == self.alphas[step]

    def check(self):
        """On a copy, so that the next action finds what a kill has left."""
        if not self.run.exists():
            return
        run = Path(shutil.copytree(self.run, self.folder / "copy"))
        for name in ("final", "best"):
            recover(run / name)
        self.check_own_files(run)
        self.check_checkpoints(run)
        self.check_best(run)
        shutil.rmtree(run)

    def check_own_files(self, run):
        present = {sha(path) for path in files_in(run)}
        for digest, path in self.own_files.items():
            assert digest in present, f"{path} is gone"
            if path.name != "README.md" and "checkpoints" not in path.parts:
                assert sha(run / path.relative_to(self.run)) == digest

    def check_checkpoints(self, run):
        before, self.saved = self.saved, {}
        for step in map(str, Checkpoints(run / "checkpoints").steps()):
            folder = run / "checkpoints" / step
            if (manifest := self.whole_manifest(folder)) is None:
                assert step in self.damaged, f"{folder} is listed, and not whole"
                continue
            metadata = manifest["metadata"]
            wanted = {name: np.empty(shape, np.float32) for name, shape in metadata["identity"]["shapes"].items()}
            weights = Checkpoint(folder, metadata).restore({"weights": wanted})["weights"]
            assert all(np.isfinite(array).all() for array in weights.values())
            self.saved[step] = manifest["digest"]
            self.damaged.discard(step)
            if before.get(step) != manifest["digest"]:
                self.alphas[step] = self.keys.get("lora__alpha")
                interval = self.keys["training__keep_interval"]
                if not self.keys["training__max_checkpoints"] or (interval and int(step) % interval == 0):
                    self.lasting.add(step)
        assert self.lasting <= self.saved.keys()
        assert max(map(int, self.saved), default=0) >= max(map(int, before), default=0)

    def whole_manifest(self, folder):
        with contextlib.suppress(OSError, ValueError):
            manifest = json.loads((folder / "manifest.json").read_text())
            if all(sha(folder / name) == digest for name, (_, digest) in manifest["files"].items()):
                return manifest
        return None

    def check_best(self, run):
        before, manifest = self.best, model_folders.manifest_or_empty(run / "best")
        is_sound = manifest and not model_folders.is_broken(model_folders.find_faults(run / "best"))
        self.best = (manifest, sha(next((run / "best").glob("*.safetensors")))) if is_sound else None
        if before:
            is_comparable = self.best and manifest["val_data"] == before[0]["val_data"]
            is_no_worse = is_comparable and manifest["val_loss"] <= before[0]["val_loss"]
            assert is_no_worse or before[1] in map(sha, run.glob("best.*/*.safetensors"))


WEIGHTS = {
    User.train: 2,
    User.resume: 2,
    User.stop: 1,
    User.kill: 3,
    User.change_key: 3,
    User.change_validation_data: 2,
    User.add_file: 3,
    User.damage: 2,
    User.export: 2,
}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("sequences")))


@pytest.mark.slow
def test_nothing_is_lost_whatever_the_user_does(seed, base, data, tmp_path):
    user = User(base, data, tmp_path, seed)
    first = user.random.choice([User.train, User.train, User.stop, User.kill])
    for action in (first, *user.random.choices([*WEIGHTS], [*WEIGHTS.values()], k=ACTIONS_IN_A_SEQUENCE), User.train):
        print(f"== {action.__name__}")
        action(user)
        user.check()
