"""fp16, and what happens when memory is short."""

import dataclasses

import jax
import numpy as np
import numpy_model
import pytest
import safetensors.numpy
import support
from support import events, logged, read_jsonl

import jtrain
from jtrain.parallel.layout import Layout
from jtrain.train import guards
from jtrain.train.guards import LossScale


@pytest.mark.slow
def test_fp16_survives_huge_activations_and_loses_no_batch_to_its_scale(make_config, data, tmp_path, monkeypatch):
    model = support.write_model(tmp_path / "model")
    tensors = support.read_tensors(model)
    for name in ("gate_proj", "up_proj"):  # their product, and the residual stream after it, pass 65,504
        tensors[f"model.layers.1.mlp.{name}.weight"] *= 500
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    monkeypatch.setattr(guards, "_FIRST_SCALE", 2.0**30)
    common = {"model__path": model, "training__shuffle": False}
    jtrain.fit(exact := make_config("exact", **common))
    with jtrain.build(half := make_config(training__mixed_precision="fp16", **common)) as trainer:
        assert [report.skipped for report in trainer.steps()] == [False] * 3
        assert 1 < trainer._state.loss_scale.factor < 2**24
    assert logged(half)[0] == pytest.approx(numpy_model.mean_loss(model, read_jsonl(data)[:4]), abs=2e-3)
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


@pytest.mark.slow
def test_auto_recomputes_more_as_memory_shrinks(make_config, monkeypatch, capsys):
    jtrain.fit(roomy := make_config("roomy"))
    first = events(roomy, "config")[0]
    tight = dataclasses.replace(Layout.local(), device_bytes=first["peak_bytes"])
    monkeypatch.setattr(Layout, "local", lambda: tight)
    jtrain.fit(config := make_config())
    second = events(config, "config")[0]
    assert first["remat"] == "none" != second["remat"] and second["peak_bytes"] < first["peak_bytes"]
    assert f"remat {second['remat']}" in capsys.readouterr().out


def exhausted(text="Out of memory while trying to allocate 1 bytes."):
    return jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {text}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("Out of memory while trying to allocate 1 bytes.", r"ran out of memory(.|\n)*Try --config\."),
        ("Underlying backend ran out of memory trying to instantiate command buffer", "MEM_FRACTION=0.85"),
        ("Failed to allocate 8GiB of pinned host memory", "Offload less"),
    ],
)
def test_running_out_of_memory_becomes_advice(text, advice, make_config):
    def exhaust(event):
        if event["type"] == "step":
            raise exhausted(text)

    with pytest.raises(jtrain.TrainingError, match=advice):
        jtrain.fit(make_config(), hooks=[exhaust])


@pytest.fixture
def first_call_fails(monkeypatch):
    """After it has taken over the state."""
    failures, call = [exhausted()], jax.stages.Compiled.__call__

    def failing(compiled, *arguments):
        result = call(compiled, *arguments)
        if failures:
            raise failures.pop()
        return result

    return lambda: monkeypatch.setattr(jax.stages.Compiled, "__call__", failing)


@pytest.mark.slow
def test_a_first_step_that_runs_out_steps_down_to_the_same_run(first_call_fails, one_device_run, tmp_path, capsys):
    reference = one_device_run("full")
    support.train_until(config := support.variant(reference, tmp_path, data__val=None), 1)
    first_call_fails()
    jtrain.fit(config)
    assert "Going on with remat selective" in capsys.readouterr().err
    support.assert_same_run(config, reference)


@pytest.mark.slow
def test_a_chosen_remat_is_not_stepped_down(first_call_fails, make_config):
    first_call_fails()
    with pytest.raises(jtrain.TrainingError, match="ran out of memory"):
        jtrain.fit(make_config(memory__remat="none"))


def test_a_host_that_is_too_small_is_said_before_the_first_step(make_config, monkeypatch, capsys):
    monkeypatch.setattr("jtrain.jobs.memory_checks.host_memory", lambda: 1 << 30)
    with jtrain.build(make_config()):
        assert "of the host's memory, and the host has 1.00 GiB" in capsys.readouterr().err
