"""Each guard, with its fault injected."""

import jax
import numpy as np
import pytest
import support
from support import assert_same_tensors, events, final_tensors, logged, write_jsonl

import jtrain
from jtrain.events import make_event
from jtrain.hooks.divergence import SpikeGuard
from jtrain.optim.guards import Guards, GuardState


@jax.jit
def verdicts(losses, norms, targets):
    return jax.lax.scan(
        lambda state, x: Guards(2.0, 10.0).judge(state, *x), GuardState.first(), (losses, norms, targets)
    )[1]


def steady(noise=0.0, steps=300):
    """Losses, norms and numbers of targets."""
    random = np.random.default_rng(0)
    return [
        *(np.exp(noise * random.standard_normal((2, steps), np.float32)) * np.float32([[2], [1]])),
        np.full(steps, 1000),
    ]


def test_a_constant_norm_raises_no_alarm():
    found = verdicts(*steady())
    assert not found.outlier.any() and (found.factor == 1).all()


def test_zclip_brings_a_spike_to_near_the_mean_once_it_has_watched():
    losses, norms, targets = steady(0.1)
    norms[[5, 200]] = 1.8
    found = verdicts(losses, norms, targets)
    assert found.factor[5] == 1 and 1 < 1.8 * found.factor[200] < 1.15 and not found.outlier.any()


def test_an_outlier_is_scored_before_it_is_recorded_and_then_kept_out():
    losses, norms, targets = steady(0.05)
    losses[150:160], norms[200], losses[250] = 4, 3, np.nan
    found = verdicts(losses, norms, targets)
    assert np.flatnonzero(found.outlier).tolist() == [*range(150, 160), 200]
    window = losses[50:150]
    np.testing.assert_allclose(found.outlier_z[150:160, 0], (4 - window.mean()) / window.std(), rtol=1e-3)
    assert np.isfinite(found.outlier_z[251]).all()


def test_a_short_batch_is_noisier_but_no_outlier():
    losses, norms, targets = steady(0.02)
    losses[100], norms[100], targets[100] = 3, 6, 25
    found = verdicts(losses, norms, targets)
    assert not found.outlier.any() and found.factor[100] == 1


def test_data_that_has_changed_for_good_is_accepted_in_the_end():
    losses, norms, targets = steady(0.02)
    losses[100:] *= 2
    found = verdicts(losses, norms, targets)
    assert np.flatnonzero(found.outlier).tolist() == list(range(100, 150)) and found.relearning[149]


@pytest.mark.parametrize("noise", [0.05, 0.2, 0.4])
def test_noise_on_a_falling_loss_causes_no_skip_and_no_rollback(noise):
    losses, norms, targets = steady(noise, 5000)
    losses *= np.exp(-np.arange(5000) / 1000)
    assert not verdicts(losses, norms, targets).outlier.any()
    guard = SpikeGuard(3)
    assert not any(guard(make_event("step", loss=loss, skipped=False)) for loss in losses.tolist())


def counting(count, seed):
    """Easy to learn: each token is the one before plus one."""
    starts = np.random.default_rng(seed).integers(0, 16, count)
    return [{"input_ids": ((start + np.arange(32)) % 16).tolist()} for start in starts]


def poison(count):
    return [{"input_ids": row.tolist()} for row in np.random.default_rng(1).integers(0, 16, (count, 32))]


@pytest.fixture
def run_on(make_config, tmp_path):
    """Steps of four records, in order. The first sixty learn the task."""
    val = write_jsonl(tmp_path / "val.jsonl", counting(4, 2))

    def config(name, records, **changes):
        train = write_jsonl(tmp_path / f"{name}.jsonl", counting(240, 0) + records)
        usual = {"data__val": val, "optimizer__lr": 5e-3, "training__shuffle": False, "training__save_interval": 10}
        return make_config(name, data__train=train, training__max_steps=100, **usual | changes)

    return config


UNGUARDED = {"guards__zclip_z": 0, "guards__outlier_z": 0, "guards__spike_factor": 0}


def test_guards_keep_out_a_poisoned_stretch_and_leave_a_healthy_run_alone(run_on):
    results = {}
    for name, records in (("poisoned", poison(140) + counting(20, 3)), ("healthy", counting(160, 3))):
        guarded, unguarded = run_on(f"{name}1", records), run_on(f"{name}2", records, **UNGUARDED)
        results[name] = guarded, jtrain.fit(guarded).val_loss, jtrain.fit(unguarded).val_loss
    config, guarded, unguarded = results["poisoned"]
    assert guarded < 0.1 < 0.5 < unguarded
    assert len(events(config, "rollback")) == 1 and {
        event["step"] for event in events(config, "outlier") if event["step"] > 70
    } == set(range(71, 96))
    config, guarded, unguarded = results["healthy"]
    assert guarded <= 1.02 * unguarded and not events(config, "outlier") and not events(config, "rollback")


@pytest.mark.parametrize(("interval", "to_step"), [(10, 50), (0, 0)])
def test_a_rollback_undoes_the_damage_and_survives_a_resume(interval, to_step, run_on, tmp_path):
    records = poison(40) + counting(120, 3)
    whole, broken = (run_on(name, records, guards__outlier_z=0, training__save_interval=interval) for name in "ab")
    jtrain.fit(whole)
    (rollback,) = events(whole, "rollback")
    assert (rollback["step"], rollback["to_step"], rollback["leaves_out"]) == (70, to_step, [51, 70])
    # Weights and optimiser are those of a run that never had the data in question.
    clean = support.variant(whole, tmp_path / "c", training__max_steps=80, training__save_interval=0)
    clean.data.train = write_jsonl(tmp_path / "c.jsonl", counting(240, 0)[:200] + counting(120, 3))
    jtrain.fit(clean)
    assert_same_tensors(final_tensors(whole), final_tensors(clean))
    if interval:
        support.train_until(broken, 65)
        jtrain.fit(broken)
        assert_same_tensors(final_tensors(broken), final_tensors(whole))


def test_the_run_fails_at_the_spike_after_its_last_rollback(run_on):
    config = run_on("run", poison(1200))
    config.training.max_steps = 360
    with pytest.raises(jtrain.TrainingError, match="after 3 rollbacks"):
        jtrain.fit(config)
    assert [event["count"] for event in events(config, "rollback")] == [1, 2, 3] and events(config, "failed")


def test_zclip_really_shrinks_the_update(make_config, tmp_path):
    random = np.random.default_rng(0)
    records = [{"input_ids": random.integers(0, 256, 32).tolist()} for _ in range(120)] + [
        {"input_ids": [7, 8] * 16}
    ] * 4
    plain = {"optimizer__name": "sgd", "training__grad_clip": 0, "training__shuffle": False, "guards__outlier_z": 0}
    config = make_config(
        data__train=write_jsonl(tmp_path / "train.jsonl", records), training__keep_interval=30, **plain
    )
    with jtrain.build(config) as trainer:
        weights = [jax.device_get(trainer._state.weights) for report in trainer.steps() if report.step >= 30]
    clip = events(config, "zclip")[-1]
    moved = np.sqrt(sum(np.square(weights[1][name] - weights[0][name]).sum() for name in weights[0]))
    assert clip["step"] == 31 and clip["clipped_to"] < logged(config, "grad_norm")[-1] / 2
    assert moved == pytest.approx(1e-3 * clip["clipped_to"], rel=0.01)


def test_going_on_with_harder_data_starts_the_statistics_anew(run_on, tmp_path):
    jtrain.fit(config := run_on("run", counting(160, 3)))
    harder = {"data__train": write_jsonl(tmp_path / "harder.jsonl", poison(160)), "training__max_steps": 140}
    jtrain.fit(support.variant(config, tmp_path / "run", training__allow_changed_inputs=True, **harder))
    assert (
        logged(config)[100] > 10 * logged(config)[99]
        and not events(config, "outlier")
        and not events(config, "rollback")
    )


@pytest.mark.parametrize("steps", [5, 30])
def test_ruined_weights_are_neither_saved_over_good_ones_nor_called_a_success(steps, make_config, tmp_path):
    support.train_until(make_config(training__max_steps=steps), 1)
    with pytest.raises(jtrain.TrainingError, match="not finite"):
        jtrain.fit(make_config(training__max_steps=steps, optimizer__lr=1e38, training__save_interval=3))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["1"] and not (
        tmp_path / "run/final"
    ).exists()
