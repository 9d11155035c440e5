"""Remedies that work when they are followed, and that say when they train another model."""

import dataclasses

import numpy as np
import pytest
import support

import jtrain
from jtrain.jobs import memory_checks
from jtrain.jobs.language_step import StepBuilder
from jtrain.kernels.gpus import Hardware
from jtrain.parallel import devices
from jtrain.parallel.layout import Layout


@pytest.fixture
def too_large(monkeypatch):
    monkeypatch.setattr(Layout, "hardware", Hardware("NVIDIA L4", (8, 9), 58))
    monkeypatch.setattr(StepBuilder, "peak_bytes", property(StepBuilder.estimate))  # as if it had been compiled

    def too_large(gib):
        layout = dataclasses.replace(Layout.local(), device_bytes=gib << 30)
        return support.step_builder(layout, support.QWEN_15B, base_dtype=np.float16, data__seq_len=4096)

    return too_large


def test_offloading_is_not_advised_on_a_host_that_would_refuse_it(too_large, monkeypatch):
    monkeypatch.setattr(memory_checks, "fits_this_host", lambda trial: True)
    said = memory_checks.advise(too_large(20))
    assert said.startswith("It fits") and "--config.memory.offload=" in said
    monkeypatch.setattr(memory_checks, "fits_this_host", lambda trial: False)
    said = memory_checks.advise(too_large(20))
    assert "offload" not in said and said.endswith("--config.lora.rank=16")


def test_a_change_of_the_model_is_said(too_large):
    built = too_large(2)
    said = memory_checks.advise(built, budget=built.budget)
    assert "--config.lora.rank=16" in said and "--config.lora.quantize_base=true" in said
    assert all(words in said for words in ("trains another model", "ten times the optimizer.lr", "to 4 bits"))


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_only_a_new_model_is_advised_to_have_more_positions(init, make_config):
    with pytest.raises(jtrain.UserError, match="4096 positions") as refused:
        jtrain.build(make_config(model__init=init, data__seq_len=8192))
    assert ("max_position_embeddings" in str(refused.value)) == (init == "random")


@pytest.mark.slow
@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_only_a_pretrained_model_is_advised_to_take_lora(init, make_config, monkeypatch, capsys):
    monkeypatch.setattr(memory_checks, "host_memory", lambda: 1 << 30)
    with jtrain.build(make_config(model__init=init)):
        said = capsys.readouterr().err
    assert "Use a larger host" in said and ("lora.rank" in said) == (init == "pretrained")


def test_a_smaller_share_is_below_the_users_own_and_in_the_same_variable(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.8")
    assert devices.smaller_share() == "XLA_CLIENT_MEM_FRACTION=0.72"


@pytest.mark.parametrize(
    ("changes", "model", "undone"),
    [
        ({"memory__state_dtype": "bf16"}, support.QWEN_15B, "memory.state_dtype=fp32"),
        ({"training__mixed_precision": "fp8"}, support.QWEN_7B, "training.mixed_precision=auto"),
    ],
)
def test_advice_undoes_a_setting_that_excludes_its_method(changes, model, undone, monkeypatch):
    monkeypatch.setattr(StepBuilder, "peak_bytes", property(StepBuilder.estimate))
    built = support.step_builder(
        dataclasses.replace(Layout.local(), device_bytes=8 << 30), model, 1, np.float16, **changes
    )
    advice = memory_checks.advise(built, budget=built.budget)
    assert "--config.lora.rank=16" in advice and f"--config.{undone}" in advice
