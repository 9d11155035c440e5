"""A model of one's own, and the tabular example."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import optax
import pyarrow
import pyarrow.parquet
import pytest
import support
from flax import nnx
from support import assert_same_tensors, events, logged

import jtrain
from jtrain.main import main

X = np.random.default_rng(0).standard_normal((22, 4), np.float32)
DATA = {"x": X, "y": (X[:, 0] > 0).astype(np.int32)}


class Net(nnx.Module):
    def __init__(self, dropout=0.3):
        rngs = nnx.Rngs(0)
        self.hidden, self.out = nnx.Linear(4, 8, use_bias=False, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, momentum=0.5, rngs=rngs), nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(jnp.tanh(self.norm(self.hidden(x)))))


def loss(model, batch):
    logits = model(batch["x"])
    accuracy = jnp.mean(logits.argmax(-1) == batch["y"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), {"accuracy": accuracy}


def configured(folder, **changes):
    return support.variant(jtrain.default_config(), folder, **{"data__batch_size": 6, "training__epochs": 2} | changes)


def test_it_equals_a_plain_flax_loop(tmp_path):
    def error_rate(model, batch):
        return 1 - loss(model, batch)[1]["accuracy"]

    rule = optax.sgd(0.1, momentum=0.9)
    task = jtrain.Task(model=Net(0), loss=loss, train=DATA, val=DATA, evaluate=error_rate, optimizer=rule)
    result = jtrain.fit(config := configured(tmp_path, training__shuffle=False, training__grad_clip=0), task=task)

    model, losses = Net(0), []
    optimizer, differentiate = (
        nnx.Optimizer(model, rule, wrt=nnx.Param),
        nnx.jit(nnx.value_and_grad(loss, has_aux=True)),
    )
    for first in [0, 6, 12, 18] * 2:
        (value, _), gradient = differentiate(model, {name: x[first : first + 6] for name, x in DATA.items()})
        optimizer.update(model, gradient)
        losses.append(float(value))
    model.eval()
    assert logged(config) == pytest.approx(losses, abs=1e-5)
    assert result.val_loss == pytest.approx(float(error_rate(model, DATA)), abs=1e-6)
    np.testing.assert_allclose(result.weights["norm/mean"], model.norm.mean[...], atol=1e-5)
    np.testing.assert_allclose(task.load(tmp_path / "final")(X), model(X), atol=1e-5)
    np.testing.assert_array_equal(task.model.out.kernel[...], Net().out.kernel[...])
    assert 0 <= events(config, "step")[0]["scalars"]["accuracy"] <= 1


@pytest.mark.slow
def test_dropout_statistics_and_augmentation_are_the_same_on_any_devices_and_after_a_resume(use_devices, tmp_path):
    drawn = set()

    def jitter(example, random):
        drawn.add(noise := random.normal())
        return {"x": example[0] + np.float32(noise / 10), "y": example[1]}

    task = jtrain.Task(model=Net(), loss=loss, train=list(zip(X, DATA["y"], strict=True)), augment=jitter)
    changes = {"optimizer__lr": 0.05, "training__gradient_accumulation": 2}
    whole = jtrain.fit(configured(tmp_path / "one", **changes), task=task)
    assert len(drawn) >= 2 * len(X)
    use_devices(4)
    config = configured(tmp_path / "four", sharding__zero_stage=3, **changes)
    with jtrain.build(config, task=task) as trainer:
        next(trainer.steps())
        assert trainer._state.weights["hidden/kernel"].addressable_shards[0].data.shape == (1, 8)
        trainer.save()
    assert_same_tensors(jtrain.fit(config, task=task).weights, whole.weights, atol=1e-5)


@pytest.mark.slow
def test_muon_on_four_devices_is_optaxs_on_one(use_devices, tmp_path):
    muon = optax.contrib.muon(0.05, consistent_rms=0.2)
    rule = optax.partition(
        {2: muon, 1: optax.adam(0.05)}, lambda weights: {name: x.ndim for name, x in weights.items()}
    )
    task = jtrain.Task(model=Net(), loss=loss, train=DATA)
    expected = jtrain.fit(configured(tmp_path / "optax"), task=dataclasses.replace(task, optimizer=rule)).weights
    use_devices(4)
    keys = {"optimizer__name": "muon", "optimizer__lr": 0.05, "optimizer__weight_decay": 0, "sharding__zero_stage": 3}
    actual = jtrain.fit(configured(tmp_path / "ours", training__lr_scheduler="constant", **keys), task=task).weights
    assert_same_tensors(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_dropout_draws_new_masks_in_each_step(tmp_path):
    config = configured(tmp_path, data__batch_size=22, optimizer__lr=0, training__shuffle=False)
    jtrain.fit(config, task=jtrain.Task(model=Net(), loss=loss, train=DATA))
    assert len(set(logged(config))) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train": iter([])}, "cannot be resumed"),
        ({"train": {"x": X, "y": X[:3]}}, "same number of rows"),
        ({"loss": lambda model, batch: model(batch["x"])}, "mean over the batch"),
        ({"model": lambda x: x}, "nnx.Module"),
    ],
)
def test_a_bad_task(change, cause, tmp_path):
    with pytest.raises(jtrain.UserError, match=cause):
        jtrain.fit(configured(tmp_path), task=jtrain.Task(**{"model": Net(), "loss": loss, "train": DATA} | change))


@pytest.mark.slow
def test_the_tabular_model_learns_a_known_function(tmp_path, capsys):
    x = np.random.default_rng(0).uniform(-2, 2, (1200, 2))
    y = 1000 + 100 * (np.sin(x[:, 0]) + x[:, 0] * x[:, 1])
    rows = [{"input": [a, 1e4 * b], "target": [c]} for (a, b), c in zip(x.tolist(), y.tolist(), strict=True)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[:1024]), tmp_path / "train.parquet")
    (tmp_path / "val.json").write_text(json.dumps({"examples": rows[1024:]}))
    files = {"data__train": tmp_path / "train.parquet", "data__val": tmp_path / "val.json"}
    config = configured(
        tmp_path / "run", model__mode="tabular", data__batch_size=64, training__epochs=30, optimizer__lr=1e-2, **files
    )
    result = jtrain.fit(config)
    assert result.val_loss < 1e-3 * y.var()
    assert not events(config, "outlier") and not events(config, "rollback")
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result.val_loss)
    assert main(["generate", str(tmp_path / "run"), "--prompt=x"]) == 2
    assert "no language model" in capsys.readouterr().err


@pytest.mark.slow
def test_small_updates_add_up_in_a_bf16_model(tmp_path):
    model = nnx.Linear(
        1, 1, use_bias=False, param_dtype=jnp.bfloat16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    task = jtrain.Task(
        model=model, loss=lambda m, b: m(b["x"]).mean(), train={"x": np.ones((6, 1))}, optimizer=optax.sgd(1e-4)
    )
    weights = jtrain.fit(configured(tmp_path, training__epochs=1000, training__log_interval=500), task=task).weights
    assert weights["kernel"].item() == pytest.approx(0.9, abs=1e-3)
