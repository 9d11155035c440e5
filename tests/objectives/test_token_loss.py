"""A loss of the user's own on the language model."""

import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from flax import nnx
from support import events, logged

import jtrain
from jtrain.data.packing import NO_TARGET
from jtrain.jobs.source import newest_checkpoint
from jtrain.main import main
from jtrain.parallel.layout import Layout
from jtrain.run.directory import RunDirectory


def manuals_example():
    blocks = re.findall(r"```python\n(.*?)```", (support.ROOT / "docs/python.md").read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "loss=focal" in block)
    return example


def manuals_loss():
    names = {}
    exec(manuals_example().partition("\nconfig =")[0], names)
    return names["focal_loss"]


def coupled(log_probs, batch):
    """A token's gradient depends on its whole sequence. Where there is no target, the root's gradient is infinite."""
    mean = jnp.sum(log_probs, 1, keepdims=True) / jnp.maximum(batch["mask"].sum(1, keepdims=True), 1)
    return jnp.sqrt(-log_probs) * (1 + batch["targets"] % 3) * mean**2 / (1 + batch["positions"] + batch["tokens"] % 2)


def cross_entropy(log_probs, batch):
    return -log_probs, {"probability": jnp.exp(log_probs)}


@pytest.mark.parametrize(
    ("loss", "devices", "changes"),
    [
        (None, 1, {}),
        (coupled, 4, {"sharding__zero_stage": 3, "training__gradient_accumulation": 2}),
        (coupled, 1, {"lora__rank": 4, "data__seq_len": 100}),  # 400 tokens: two chunks, the second padded
    ],
    ids=["the manual's", "sharded and accumulated", "LoRA in chunks"],
)
def test_the_gradient_is_that_of_plain_autodiff(loss, devices, changes):
    loss = loss or manuals_loss()
    built = support.step_builder(Layout.of(jax.devices()[:devices]), loss=loss, **support.PLAIN_SGD, **changes)
    weights, batch = support.step_inputs(built)
    tokens, positions, targets = (x.reshape(-1, built.seq_len) for x in batch[:3])
    mask = targets != NO_TARGET

    def mean_loss(trainable):
        log_probs = support.plain_log_probs(built.spec, weights | trainable, batch).reshape(mask.shape)
        shown = {"tokens": tokens, "positions": positions, "targets": np.maximum(targets, 0), "mask": mask}
        result = loss(jnp.where(mask, log_probs, 0), shown)
        return jnp.mean(result[0] if isinstance(result, tuple) else result, where=mask)

    value, gradient = jax.jit(jax.value_and_grad(mean_loss))({name: weights[name] for name in built.spec.trainable})
    change, metrics = support.take_step(built, weights, batch)
    assert metrics.loss == pytest.approx(float(value), rel=1e-5)
    largest = max(np.abs(x).max() for x in gradient.values())
    assert largest > 0.01
    support.assert_same_tensors(change, gradient, atol=1e-5 * largest)


@pytest.mark.slow
def test_the_manuals_example_is_short_and_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(manuals_example(), names := {})
    assert len(manuals_example().splitlines()) <= 20
    assert names["result"].val_loss < names["result"].initial_val_loss


@pytest.mark.slow
def test_cross_entropy_written_by_hand_is_the_usual_run(one_device_run, tmp_path, capsys):
    reference = one_device_run("full")
    jtrain.fit(config := support.variant(reference, tmp_path), loss=cross_entropy)
    support.assert_same_run(config, reference)
    scalars, last = logged(config, "scalars"), events(config, "eval")[-1]
    assert [each["cross_entropy"] for each in scalars] == pytest.approx(logged(reference), abs=1e-5)
    assert all(math.exp(-each["cross_entropy"]) < each["probability"] < 1 for each in [*scalars, last["scalars"]])
    assert last["val_ppl"] == pytest.approx(events(reference, "eval")[-1]["val_ppl"], rel=1e-4)

    stored = newest_checkpoint(RunDirectory(tmp_path)).metadata["identity"]["objective"]
    assert stored == "a loss given in Python", "stored runs hold these words, and would not resume under others"

    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--json"]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["loss"] == pytest.approx(last["val_loss"], abs=1e-5) and "given in Python" in shown.err
    with pytest.raises(jtrain.UserError, match=r"the loss .*loss="):
        jtrain.fit(support.variant(config, tmp_path, training__epochs=4))


@pytest.mark.slow
def test_validation_is_of_the_users_loss_but_perplexity_is_not(make_config, data):
    result = jtrain.fit(config := make_config(data__val=data), loss=lambda log_probs, batch: -2 * log_probs)
    assert events(config, "eval")[-1]["val_ppl"] == pytest.approx(math.exp(result.val_loss / 2), rel=1e-5)
    assert events(config, "epoch_end")[-1]["perplexity"] is None


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda log_probs, batch: -log_probs.mean(), r"its loss has the shape \(\)\. Do not sum"),
        (lambda log_probs, batch: None, "its loss has the type NoneType"),
        (lambda log_probs, batch: (-log_probs, {"mean": log_probs.mean()}), "mean has the shape"),
        (lambda log_probs, batch: (-log_probs, log_probs), "a dict of named values"),
        (lambda log_probs, batch: (-log_probs, {"cross_entropy": log_probs}), "named cross_entropy"),
        (lambda log_probs, batch: log_probs < -1, "bool values"),
        ("focal", "must be a function"),
    ],
)
def test_a_loss_of_another_form_is_refused_before_anything_is_written(loss, cause, make_config, tmp_path):
    with pytest.raises(jtrain.UserError, match=cause):
        jtrain.fit(make_config(), loss=loss)
    assert not (tmp_path / "run").exists()


def test_what_a_loss_would_leave_without_effect_is_refused(make_config):
    with pytest.raises(jtrain.UserError, match=r"training\.z_loss"):
        jtrain.fit(make_config(training__z_loss=1e-4), loss=cross_entropy)
    task = jtrain.Task(model=nnx.Linear(1, 1, rngs=nnx.Rngs(0)), loss=lambda *_: 0.0, train={"x": np.ones((2, 1))})
    with pytest.raises(jtrain.UserError, match="A Task has a loss of its own"):
        jtrain.fit(make_config(), task=task, loss=cross_entropy)
