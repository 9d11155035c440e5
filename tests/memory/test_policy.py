"""Ways to save memory or time leave the run as it was; the lossy ones, within a bound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import assert_same_run, events, logged

import jtrain
from jtrain.kernels import fp8
from jtrain.kernels.rounding import round_stochastically
from jtrain.memory.policy import MemoryPolicy
from jtrain.parallel.layout import Layout


@pytest.mark.slow
def test_offloading_everything_in_tiles_changes_nothing(make_config, data, tmp_path, monkeypatch, use_devices):
    """Untied, so that the table can stay on the host. The run stops and resumes on the way."""
    model = support.write_model(tmp_path / "model", tie_word_embeddings=False)
    common = {"model__path": model, "data__val": data, "tracking__sample_prompts": "hi", "tracking__sample_tokens": 3}
    common |= {"lora__rank": 4, "lora__dropout": 0.3, "data__add_tokens": "<|im_end|>", "optimizer__eps": 1e-5}
    jtrain.fit(plain := make_config("plain", **common))
    use_devices(2)
    monkeypatch.setattr(MemoryPolicy, "_smallest_tile", 25)  # three tiles, which cross sequences and need padding
    frugal = make_config(memory__offload="all", memory__remat="full", sharding__zero_stage=3, **common)
    support.train_until(frugal, 1)
    with jtrain.build(frugal) as trainer:
        list(trainer.steps())
        assert {x.sharding.memory_kind for x in jax.tree.leaves(trainer._state.optimizer) if x.ndim} == {"pinned_host"}
    assert_same_run(frugal, plain)
    assert events(frugal, "eval")[-1]["val_loss"] == pytest.approx(events(plain, "eval")[-1]["val_loss"], abs=1e-5)
    assert events(frugal, "sample")[-1]["text"] == events(plain, "sample")[-1]["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"unroll": True}, {"policy": "full", "mlp_tiles": 3, "offload_inputs": True}], ids=str
)
def test_unrolled_or_tiled_full_training_is_the_same(change, one_device_run, tmp_path, monkeypatch):
    reference = one_device_run("full")
    support.change_remat(monkeypatch, **change)
    jtrain.fit(config := support.variant(reference, tmp_path, data__val=None))
    assert_same_run(config, reference)


@pytest.fixture(scope="module")
def bf16_run(base, data, tmp_path_factory):
    changes = {"training__mixed_precision": "bf16", "training__max_steps": 60, "optimizer__lr": 2e-4}
    jtrain.fit(config := support.make_config(base, data, tmp_path_factory.mktemp("bf16"), **changes))
    assert logged(config)[-3] < logged(config)[0] - 3
    return config


@pytest.mark.slow
def test_the_path_that_a_gpu_takes_follows_fp32(one_device_run, tmp_path, monkeypatch):
    """bf16, unrolled, with the weights cast once a step, and the kernels in Pallas."""
    reference = one_device_run("full")
    support.change_remat(monkeypatch, unroll=True)
    tuned = {"training__mixed_precision": "bf16", "kernels__attention": "pallas", "kernels__fused": "pallas"}
    tuned |= {"memory__remat": "none", "data__val": None}
    with jtrain.build(config := support.variant(reference, tmp_path, **tuned)) as trainer:
        list(trainer.steps())
        forward, result = trainer._job.step.forward, trainer.result
    assert (forward.remat.unroll, forward.precision) == (True, "bfloat16")
    assert result.facts["kernels"] == dict.fromkeys(("attention", "cross_entropy", "norm"), "pallas")
    assert logged(config) == pytest.approx(logged(reference), abs=0.02)
    assert logged(config, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {"memory__state_dtype": "bf16", "training__mixed_precision": "bf16", "optimizer__weight_decay": 0.1},
        {"optimizer__name": "muon", "lora__rank": 4, "lora__lora_plus_ratio": 4.0},
    ],
    ids=["adamw in bf16", "muon with lora+"],
)
@pytest.mark.slow
def test_offloaded_moments_are_updated_as_the_others(changes):
    kept, offloaded = (
        support.step_builder(Layout.local(), memory__offload=x, **changes) for x in ("none", "optimizer")
    )
    weights, batch = support.step_inputs(kept)
    weights |= {name: weights[name].astype(x.dtype) for name, x in kept.step.weights.items()}
    support.assert_same_tensors(*(support.take_step(x, weights, batch)[0] for x in (kept, offloaded)), atol=1e-7)


@pytest.mark.slow
def test_gradients_that_travel_in_bf16_follow_those_that_do_not(bf16_run, tmp_path, use_devices):
    use_devices(2)
    jtrain.fit(config := support.variant(bf16_run, tmp_path, sharding__zero_stage=3))
    assert logged(config) == pytest.approx(logged(bf16_run), abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "bound"), [({"memory__state_dtype": "bf16"}, 0.03), ({"training__mixed_precision": "fp8"}, 0.2)], ids=str
)
def test_the_lossy_options_follow_the_bf16_curve(change, bound, bf16_run, tmp_path):
    jtrain.fit(config := support.variant(bf16_run, tmp_path, **change))
    differences = np.abs(np.subtract(logged(config), logged(bf16_run)))
    assert 1e-4 < differences.max() < bound


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_unrolled_fp8_quantises_its_weights_once_and_to_the_same_values(rank, monkeypatch):
    changes = {"training__mixed_precision": "fp8", "optimizer__name": "sgd", "optimizer__lr": 1.0, "lora__rank": rank}
    scanned, unrolled = (support.step_builder(Layout.local(), memory__remat="none", **changes) for _ in range(2))
    weights, batch = support.step_inputs(scanned)
    weights |= {name: weights[name].astype(x.dtype) for name, x in scanned.step.frozen.items()}
    expected, _ = support.take_step(scanned, weights, batch)
    support.change_remat(monkeypatch, unroll=True)
    actual, _ = support.take_step(unrolled, weights, batch)
    for name in expected:
        assert np.linalg.norm(actual[name] - expected[name]) < 0.02 * np.linalg.norm(expected[name]), name


def test_small_updates_survive_in_bf16_and_the_rounding_repeats():
    def add(step, weight):
        return round_stochastically(weight.astype(jnp.float32) + 1e-4, weight, step)

    run = jax.jit(lambda: jax.lax.fori_loop(0, 1000, add, jnp.ones((64, 64), jnp.bfloat16)).astype(jnp.float32))
    # Each element is a sum of 1,000 independent jumps of 1/128, with a chance of 0.0128 each.
    assert (run().mean(), run().std()) == pytest.approx((1.1, 0.0278), abs=0.002)
    np.testing.assert_array_equal(run(), run())


@pytest.mark.parametrize("size", [1e-8, 1, 1e6])
def test_fp8_products_and_gradients_are_close_at_any_scale(size):
    random = np.random.default_rng(0)
    x, weight, d = (random.standard_normal(shape, np.float32) for shape in ((48, 64), (32, 64), (48, 32)))
    y, pull_back = jax.vjp(fp8.project, x * size, weight)
    for ours, exact in zip((y / size, *pull_back(d / size)), (x @ weight.T, d @ weight / size, d.T @ x), strict=True):
        assert 0.01 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 0.08


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora__rank": 2, "memory__state_dtype": "bf16"}, "for full training"),
        ({"lora__rank": 2, "lora__quantize_base": True, "training__mixed_precision": "fp8"}, "dense weights"),
        ({"kernels__attention": "cudnn", "training__deterministic": True}, "any order"),
    ],
)
def test_options_that_exclude_each_other(changes, cause, make_config):
    with pytest.raises(jtrain.UserError, match=cause):
        jtrain.fit(make_config(**changes))
