"""Writes the runs in this folder. Run it with a release's source, never to make a failing test pass:

    git worktree add /tmp/release b8493fd
    PYTHONPATH=/tmp/release:/tmp/release/tests python tests/stored/write_runs.py

`NAME.tar.gz` is a run that stopped mid-way, with its config and inputs. `NAME.unbroken.tar.gz` is the same run, trained
to its end in one go. An archive that exists is never written again. All are by b8493fd (0.1.0) on JAX 0.10.2, except
`version-1.tar.gz`, which is a few commits older.
"""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import support
from flax import nnx

import jtrain

FOLDER = Path(__file__).parent
STOPPED_AT = {"version-1": 2, "qlora": 3, "bf16-state": 3, "task": 30}
"""The task's run is long enough for the statistical guards to be armed."""

_CONFIGS = {
    "qlora": """
model: {path: base}
data: {train: train.jsonl, val_fraction: 0.2, add_tokens: <|im_end|>, batch_size: 2, seq_len: 32}
lora: {rank: 2, target_modules: [q_proj, v_proj, down_proj], dropout: 0.1, quantize_base: true, double_quantize: true}
optimizer: {lr: 1e-2, eps: 1e-5}
training: {output_dir: run, max_steps: 6, gradient_accumulation: 2}
tracking: {tensorboard: false}
""",
    "bf16-state": """
model: {init: random, config: llama.json}
data: {train: train.jsonl, tokenizer: "jtrain:bytes", batch_size: 2, seq_len: 32}
memory: {state_dtype: bf16}
optimizer: {lr: 1e-2, eps: 1e-5, weight_decay: 0.1}
training: {output_dir: run, max_steps: 6}
tracking: {tensorboard: false}
""",
    "task": """
data: {batch_size: 4}
optimizer: {lr: 1e-2, eps: 1e-5}
training: {output_dir: run, max_steps: 40, shuffle: false, mixed_precision: fp16}
tracking: {tensorboard: false}
""",
}
_SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.out = nnx.Linear(4, 8, use_bias=False, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.tanh(self.norm(self.hidden(x)))))[:, 0]


class StepCounter:
    """A user's hook with state."""

    def __init__(self):
        self.state = {"steps": 0}

    def __call__(self, event):
        if event["type"] == "step":
            self.state["steps"] += 1


def arguments(name):
    """What `fit` and `build` get besides the config."""
    return {"hooks": [StepCounter()], "task": _task()} if name == "task" else {}


def _task():
    """Steps 30 and 31, on either side of the stop, have a loss that is not finite."""
    x, variance = np.sin(np.arange(160 * 4.0) ** 2).reshape(160, 4).round(3), np.ones(160)
    variance[29 * 4 : 31 * 4] = 0
    examples = {"x": x, "y": x[:, 0] - x[:, 1], "variance": variance}
    return jtrain.Task(
        model=Net(nnx.Rngs(0)),
        loss=lambda model, batch: ((model(batch["x"]) - batch["y"]) ** 2 / batch["variance"]).mean(),
        train=examples,
        val={name: column[:4] for name, column in examples.items()},
        augment=lambda example, random: example | {"y": example["y"] + 0.1 * random.random()},
    )


def _write_inputs(name):
    Path("config.yaml").write_text(_CONFIGS[name].lstrip())
    if name != "task":
        support.write_jsonl(Path("train.jsonl"), support.ragged_records(20))
    if name == "qlora":
        base = support.write_model(Path("base"), dtype=np.float16, intermediate_size=64, num_key_value_heads=1)
        coarse = {name: np.round(8 * tensor) / 8 for name, tensor in support.read_tensors(base).items()}
        safetensors.numpy.save_file(coarse, base / "model.safetensors")  # few values, so that it compresses
    if name == "bf16-state":
        llama = support.QWEN2 | _SIZES | {"model_type": "llama", "rope_scaling": _LLAMA_3_ROPE}
        Path("llama.json").write_text(json.dumps(llama))


def _pack(archive, paths):
    def without_owner(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "x:gz") as packed:
        for path in paths:
            packed.add(path, filter=without_owner)


def _write(name):
    stopped, unbroken = FOLDER / f"{name}.tar.gz", FOLDER / f"{name}.unbroken.tar.gz"
    if stopped.exists():
        shutil.unpack_archive(stopped, filter="data")
    else:
        _write_inputs(name)
        with jtrain.build(jtrain.load_config("config.yaml"), **arguments(name)) as trainer:
            next(report for report in trainer.steps() if report.step == STOPPED_AT[name])
            trainer.save()
        _pack(stopped, sorted(Path().iterdir()))
    if not unbroken.exists():
        shutil.rmtree("run")
        jtrain.fit(jtrain.load_config("config.yaml"), **arguments(name))
        _pack(unbroken, sorted(path for path in Path("run").iterdir() if path.name != "best"))  # it repeats final/


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"  # as the tests
    with tempfile.TemporaryDirectory() as cache:
        for name in STOPPED_AT:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                os.environ.update(JTRAIN_HOME=f"{folder}/home", JTRAIN_CACHE_DIR=cache)
                _write(name)
