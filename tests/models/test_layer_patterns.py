"""Models with windows, delta nets or experts, as a whole. The peers' tests compare them with transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import support
from support import FAMILIES, PLAIN_SGD, QWEN2, events, logged, paths_of, positions_of, read_tensors, write_family

import jtrain
from jtrain.data.packing import Batch
from jtrain.hf.load import Pretrained
from jtrain.main import main
from jtrain.models.architecture import parse_architecture
from jtrain.models.spec import spec_of
from jtrain.parallel.layout import Layout
from jtrain.train import guards

slow = pytest.mark.slow


def builder(family, devices=1, **changes):
    return support.step_builder(Layout.of(jax.devices()[:devices]), QWEN2 | FAMILIES[family], **PLAIN_SGD | changes)


def as_released(folder):
    """Wraps a text model as Qwen3.5's files do."""
    config, tensors = json.loads((folder / "config.json").read_text()), read_tensors(folder)
    whole = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(whole))
    tensors = {name.replace("model.", "model.language_model."): x for name, x in tensors.items()}
    untrained = {
        "model.visual.pos_embed.weight": np.ones((2, 2), np.float16),
        "mtp.norm.weight": np.ones(3, np.float32),
    }
    safetensors.numpy.save_file(tensors | untrained, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "family", [name if name in ("windows", "qwen3_5_moe") else pytest.param(name, marks=slow) for name in FAMILIES]
)
def test_packed_documents_and_shared_prompts_equal_each_alone(family):
    built, row = builder(family), [3, 70, (9, 40, 2, 20), (2, 5, 5), 2]
    weights = jax.device_put(support.step_inputs(built)[0])
    positions, paths = positions_of(row), list(paths_of(row))
    tokens = np.random.default_rng(0).integers(0, 256, positions.shape)

    @jax.jit
    def logits(tokens, positions, replies):
        batch = Batch(tokens, positions, tokens, None, replies=replies)
        return support.plain_logits(built.spec.model(weights), batch).reshape(*tokens.shape, -1)

    alone = np.array([np.pad(tokens[0, path], (0, 70 - len(path))) for path in paths])
    packed, expected = logits(tokens, positions, tokens)[0], logits(alone, positions_of(*[[70]] * len(paths)), None)
    for path, theirs in zip(paths, expected, strict=True):
        np.testing.assert_allclose(packed[path], theirs[: len(path)], atol=1e-4)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_four_devices_at_stage_3_with_accumulation_and_tiles_equal_one(family, monkeypatch):
    balance = {"training__router_aux_loss_coef": 0.5} if "moe" in family else {}
    one = builder(family, data__batch_size=8, memory__remat="none", **balance)
    weights, batch = support.step_inputs(one)
    expected, theirs = support.take_step(one, weights, batch)
    support.change_remat(monkeypatch, mlp_tiles=3)
    four = builder(family, 4, sharding__zero_stage=3, training__gradient_accumulation=2, **balance)
    actual, ours = support.take_step(four, weights, jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[2:]), batch))
    assert all(abs(change).max() > 1e-6 for change in expected.values())
    support.assert_same_tensors(actual, expected, atol=2e-5)
    ours, theirs = jax.device_get((ours, theirs))
    assert ours.loss == pytest.approx(theirs.loss, abs=1e-5)
    for name in ("aux_loss", "expert_load_max", "expert_load_std", "experts_idle") if balance else ():
        assert ours.scalars[name] == pytest.approx(theirs.scalars[name], abs=1e-5)


@slow
@pytest.mark.parametrize(("precision", "backend", "tolerance"), [("fp16", "pallas", 0.03), ("bf16", "xla", 0.2)])
def test_16_bits_give_nearly_the_gradient_of_fp32(precision, backend, tolerance, monkeypatch):
    """Every expert is active, so rounding changes no routing. With a small epsilon, tiny heads would magnify it."""
    monkeypatch.setattr(guards, "_FIRST_SCALE", 256)  # a run would halve it until the gradient fits
    model, devices = (
        QWEN2 | FAMILIES["qwen3_5_moe"] | {"num_experts": 2, "rms_norm_eps": 0.01},
        Layout.of(jax.devices()[:1]),
    )
    exact = support.step_builder(devices, model, **PLAIN_SGD)
    rounded = support.step_builder(
        devices, model, training__mixed_precision=precision, kernels__experts=backend, **PLAIN_SGD
    )
    inputs = support.step_inputs(exact)
    (expected, _), (actual, metrics) = support.take_step(exact, *inputs), support.take_step(rounded, *inputs)
    assert not metrics.retry
    for name in expected:
        assert np.linalg.norm(actual[name] - expected[name]) < tolerance * np.linalg.norm(expected[name]), name


@slow
def test_grpo_with_qlora_on_experts_resumes_and_merges_into_the_released_layout(tmp_path):
    base = as_released(write_family(tmp_path / "base", "qwen3_5_moe"))
    lora = {"lora__rank": 2, "lora__target_modules": "all_linear,experts", "lora__quantize_base": True}
    changes = lora | {"lora__double_quantize": True, "objective__beta": 0.1, "data__val": None, "optimizer__lr": 1e-2}
    config = support.objective_config("grpo", base, tmp_path, **changes)
    support.train_until(config, 1)
    jtrain.fit(config)
    first, *_, last = (event["scalars"] for event in events(config, "step"))
    assert events(config, "resume") and first["kl"] < 1e-8 < last["kl"] and first["expert_load_max"] > 1
    assert all(logged(config, "grad_norm"))

    jtrain.load(tmp_path / "run").export(tmp_path / "merged", merge=True)
    assert read_tensors(tmp_path / "merged").keys() == read_tensors(base).keys()
    # The run itself would give GRPO's loss, and its adapter's folder gives the cross-entropy.
    merged, adapted = (
        jtrain.load(tmp_path / folder).evaluate(support.ragged_records(4)).loss for folder in ("merged", "run/final")
    )
    assert merged == pytest.approx(adapted, abs=1e-4)


@slow
def test_a_full_runs_export_needs_its_base_for_the_vision_tower(make_config, tmp_path, capsys):
    base = as_released(
        write_family(tmp_path / "base", "qwen3_5", num_hidden_layers=1, layer_types=["linear_attention"])
    )
    jtrain.fit(make_config(model__path=base, training__max_steps=1))
    moved = shutil.move(base, tmp_path / "moved")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 2
    assert "takes the vision tower from the run's base" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), f"--config.model.path={moved}"]) == 0
    assert read_tensors(tmp_path / "out")["model.visual.pos_embed.weight"].dtype == np.float16
    support.assert_same_tensors(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "run/final"))


def test_experts_are_read_fused_or_one_by_one_and_a_missing_one_is_named(tmp_path):
    tensors = read_tensors(write_family(tmp_path, "qwen3_moe"))
    spec, name = spec_of(parse_architecture(QWEN2 | FAMILIES["qwen3_moe"], ""), None), "model.layers.1.mlp.experts"
    fused = tensors.pop(f"{name}.gate_up_proj")
    for number, matrix in enumerate(fused):
        tensors |= {f"{name}.{number}.gate_proj.weight": matrix[:64], f"{name}.{number}.up_proj.weight": matrix[64:]}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(Pretrained(tmp_path, spec, (), {}).read(f"{name}.gate_up_proj"), fused)
    del tensors[f"{name}.3.up_proj.weight"]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(jtrain.UserError, match=f"no tensor {name}.3.up_proj.weight"):
        Pretrained(tmp_path, spec, (), {})


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_moe", {"training__mixed_precision": "fp8"}, "experts of a qwen3_moe have no FP8"),
        ("qwen3_moe", {"lora__rank": 2, "lora__target_modules": "experts", "lora__dropout": 0.1}, "no dropout"),
        ("qwen3_moe", {"lora__rank": 2, "lora__target_modules": "up_proj"}, "all together"),
        ("qwen3_moe", {"lora__rank": 2, "lora__target_modules": "in_proj_z"}, "in_proj_z matches nothing"),
        ("qwen3_5", {"lora__rank": 2, "lora__target_modules": "experts"}, "experts matches nothing"),
        ("qwen3_5", {"training__router_aux_loss_coef": 0.1}, "router_aux_loss_coef has no effect"),
        ("mistral", {"kernels__experts": "xla"}, "kernels.experts has no effect"),
        ("mistral", {"model__architecture__use_bias": True}, "has no biases"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(family, changes, cause, make_config, tmp_path):
    with pytest.raises(jtrain.UserError, match=cause):
        jtrain.fit(make_config(model__path=write_family(tmp_path / "model", family), **changes))
