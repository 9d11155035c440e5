"""fp16, and what happens when memory is short."""

import dataclasses
import os

import jax
import numpy as np
import numpy_qwen2
import pytest
import safetensors.numpy
import support
from support import events, logged, read_jsonl

import jtrain
from jtrain.assemble.machine import Machine
from jtrain.optim import loss_scale
from jtrain.optim.loss_scale import LossScale
from jtrain.parallel import launch


def test_fp16_survives_huge_activations_and_loses_no_batch_to_its_scale(make_config, data, tmp_path, monkeypatch):
    model = support.write_model(tmp_path / "model")
    tensors = support.read_tensors(model)
    for name in ("gate_proj", "up_proj"):  # their product, and the residual stream after it, pass 65,504
        tensors[f"model.layers.1.mlp.{name}.weight"] *= 500
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    monkeypatch.setattr(loss_scale, "_FIRST", 2.0**30)
    common = {"model__path": model, "training__shuffle": False}
    jtrain.fit(exact := make_config("exact", **common))
    with jtrain.build(half := make_config(training__mixed_precision="fp16", **common)) as trainer:
        assert [report.skipped for report in trainer.steps()] == [False] * 3
        assert 1 < trainer._state.loss_scale.factor < 2**24
    assert logged(half)[0] == pytest.approx(numpy_qwen2.mean_loss(model, read_jsonl(data)[:4]), abs=2e-3)
    assert logged(half) == pytest.approx(logged(exact), abs=5e-3)
    assert logged(half, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=0.02)


@pytest.mark.parametrize(
    ("before", "loss_ok", "gradient_ok", "after", "retry"),
    [
        ((8, 3), True, True, (8, 4), False),
        ((8, 499), True, True, (16, 0), False),
        ((8, 3), True, False, (4, 0), True),
        ((8, 3), False, False, (8, 3), False),
        ((1, 0), True, False, (2**15, 0), False),
    ],
)
def test_the_loss_scale(before, loss_ok, gradient_ok, after, retry):
    assert LossScale(*np.array(before)).after(np.bool_(loss_ok), np.bool_(gradient_ok)) == (after, retry)


@pytest.mark.parametrize(("own", "expected"), [({}, ["0.94"]), ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, ["0.5"])])
def test_jax_starts_with_most_of_the_card_unless_the_user_chose(own, expected, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", dict(own))
    monkeypatch.setattr(jax, "devices", lambda: seen.extend(os.environ.values()))
    launch.start()
    assert (seen, os.environ) == (expected, own)


def test_auto_recomputes_more_as_memory_shrinks(make_config, monkeypatch, capsys):
    jtrain.fit(roomy := make_config("roomy"))
    first = events(roomy, "config")[0]
    tight = dataclasses.replace(Machine.local(), device_bytes=first["peak_bytes"])
    monkeypatch.setattr(Machine, "local", lambda: tight)
    jtrain.fit(config := make_config())
    second = events(config, "config")[0]
    assert first["remat"] == "none" != second["remat"] and second["peak_bytes"] < first["peak_bytes"]
    assert f"remat {second['remat']}" in capsys.readouterr().out


def test_running_out_of_memory_becomes_advice(make_config):
    def exhaust(event):
        if event["type"] == "step":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")

    with pytest.raises(jtrain.TrainingError, match=r"ran out of memory(.|\n)*Try --config\."):
        jtrain.fit(make_config(), hooks=[exhaust])
