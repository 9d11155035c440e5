"""Each guard, with its fault injected."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from flax import nnx
from support import assert_same_tensors, events, final_tensors, logged, write_jsonl

import jtrain
from jtrain.events import make_event
from jtrain.train.guards import Guards, GuardState
from jtrain.train.rollback import SpikeGuard


@functools.partial(jax.jit, static_argnames="skips")
def verdicts(losses, norms, targets, skips=False):
    guards = Guards(2.0, 10.0, skips)
    return jax.lax.scan(lambda state, x: guards.judge(state, *x), GuardState.first(), (losses, norms, targets))[1]


def asks_for_a_rollback(losses):
    guard = SpikeGuard(3)
    return any(guard(make_event("step", step=i, loss=float(loss), skipped=False)) for i, loss in enumerate(losses))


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


def test_a_skipped_outlier_is_scored_before_it_is_recorded_and_then_kept_out():
    losses, norms, targets = steady(0.05)
    losses[150:160], norms[200], losses[250] = 4, 3, np.nan
    found = verdicts(losses, norms, targets, skips=True)
    assert np.flatnonzero(found.skipped).tolist() == [*range(150, 160), 200, 250]
    assert np.flatnonzero(found.outlier).tolist() == [*range(150, 160), 200]
    window = losses[50:150]
    np.testing.assert_allclose(found.outlier_z[150:160, 0], (4 - window.mean()) / window.std(), rtol=1e-3)
    assert np.isfinite(found.outlier_z[251]).all()


def test_the_first_outlier_of_a_kind_is_damped_and_the_next_ones_train():
    losses, norms, targets = steady(0.05)
    losses[100::20], norms[100::20] = 9, 200
    found = verdicts(losses, norms, targets)
    assert not found.skipped.any() and found.outlier[100]
    assert 200 * found.factor[100] == pytest.approx(norms[:100].max())
    assert (200 * found.factor[140::20] > 10).all()


def test_a_short_batch_is_noisier_but_no_outlier():
    losses, norms, targets = steady(0.02)
    losses[100], norms[100], targets[100] = 3, 6, 25
    found = verdicts(losses, norms, targets)
    assert not found.outlier.any() and found.factor[100] == 1


def test_data_that_has_changed_for_good_is_accepted_in_the_end():
    losses, norms, targets = steady(0.02)
    losses[100:] *= 2
    found = verdicts(losses, norms, targets, skips=True)
    assert np.flatnonzero(found.outlier).tolist() == list(range(100, 150)) and found.relearning[149]


@pytest.mark.parametrize("noise", [0.05, 0.2, 0.4])
def test_noise_on_a_falling_loss_causes_no_skip_and_no_rollback(noise):
    losses, norms, targets = steady(noise, 5000)
    losses *= np.exp(-np.arange(5000) / 1000)
    assert not verdicts(losses, norms, targets, skips=True).skipped.any()
    assert not asks_for_a_rollback(losses)


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "noise"), [(0, 1), (0, 1e-6), (0.01, 1), (-5, 0.1), (-5, 3)])
def test_a_loss_near_or_below_zero_raises_no_alarm_until_it_diverges(mean, noise):
    _, norms, targets = steady(0.05, 2000)
    for seed in range(20):
        losses = mean + noise * np.random.default_rng(seed).standard_normal(2000, np.float32)
        assert not asks_for_a_rollback(losses) and not verdicts(losses, norms, targets).outlier.any()
    assert asks_for_a_rollback([*losses, *(mean + 2.0 ** np.arange(20))])


def test_a_rise_from_nothing_to_next_to_nothing_raises_no_alarm():
    losses = np.float32([0] * 100 + [1e-3] * 200)
    assert not asks_for_a_rollback(losses) and not verdicts(losses, *steady()[1:]).outlier.any()


def test_batches_that_are_either_known_or_not_cause_no_rollback():
    assert not asks_for_a_rollback([0] * 30 + [*(np.random.default_rng(0).random(20000) < 0.5)])


def test_a_spike_that_overflows_is_still_a_spike():
    assert asks_for_a_rollback([1] * 30 + [1e3, 1e20] + [np.inf] * 8)
    assert not asks_for_a_rollback([1] * 30 + [np.nan] * 12)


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


@pytest.mark.slow
def test_guards_keep_out_a_poisoned_stretch_and_leave_a_healthy_run_alone(run_on, capsys):
    results = {}
    for name, records in (("poisoned", poison(140) + counting(20, 3)), ("healthy", counting(160, 3))):
        guarded, unguarded = run_on(f"{name}1", records), run_on(f"{name}2", records, **UNGUARDED)
        results[name] = guarded, jtrain.fit(guarded).val_loss, jtrain.fit(unguarded).val_loss
    config, guarded, unguarded = results["poisoned"]
    assert guarded < 0.1 < 0.5 < unguarded
    assert [(event["first"], event["step"]) for event in events(config, "pass_over")] == [(51, 95)]
    assert "steps left out: 45; rollbacks: 1. If the data" in capsys.readouterr().out
    config, guarded, unguarded = results["healthy"]
    assert guarded <= 1.02 * unguarded and not events(config, "outlier") and not events(config, "rollback")


@pytest.mark.slow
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


def labelled(count, seed, new_every=0):
    """The first token tells the label. The third label is the new one."""
    labels = np.random.default_rng(seed).integers(0, 2, count)
    if new_every:
        labels[::new_every] = 2
    return [
        {"input_ids": [10 + label, 40, 50 + label], "labels": [-100, -100, 50 + label]} for label in labels.tolist()
    ]


@pytest.mark.slow
def test_a_label_that_one_record_in_fifty_has_is_learnt(make_config, tmp_path):
    known = write_jsonl(tmp_path / "known.jsonl", labelled(240, 0))
    base = jtrain.fit(make_config("known", data__train=known, optimizer__lr=5e-3)).output_dir / "final"
    data = {
        "data__train": write_jsonl(tmp_path / "new.jsonl", labelled(160, 1) + labelled(800, 2, new_every=50)),
        "data__val": write_jsonl(tmp_path / "val.jsonl", labelled(4, 3, new_every=1)),
        "model__path": base,
        "training__shuffle": False,
    }
    guarded = jtrain.fit(config := make_config("guarded", **data))
    assert events(config, "outlier") and not any(logged(config, "skipped"))
    assert guarded.val_loss < 1.2 * jtrain.fit(make_config("unguarded", **data | UNGUARDED)).val_loss
    skipping = jtrain.fit(config := make_config("skipping", **data, guards__skip_outliers=True))
    assert skipping.val_loss > 5 * guarded.val_loss
    assert events(config, "complete")[0]["guards"]["skipped"] == sum(logged(config, "skipped")) > 10


def regression(tmp_path, name, sections, val=None, **changes):
    """Steps of four examples, in order. A section is a number of steps, the input that is used and its weight."""

    def examples(sections):
        x = np.concatenate([np.eye(4)[[column] * 4 * steps] for steps, column, _ in sections])
        return {"x": x, "y": np.concatenate([np.full(4 * steps, float(y)) for steps, _, y in sections])}

    def loss(model, batch):
        return jnp.mean((model(batch["x"])[:, 0] - batch["y"]) ** 2)

    model = nnx.Linear(4, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    config = jtrain.default_config()
    config.data.batch_size = 4
    config.optimizer.update(name="sgd", momentum=0.0, lr=0.05)
    config.training.update(shuffle=False, lr_scheduler="constant", save_interval=0)
    task = jtrain.Task(model=model, loss=loss, train=examples(sections), val=val and examples(val))
    return support.variant(config, tmp_path / name, **changes), task


EASY, HARD, BRIEFLY_HARD = (60, 0, 1), (80, 1, 3), (20, 1, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sections", "val", "epochs"),
    [
        ([EASY, HARD, EASY], None, 1),
        ([EASY, BRIEFLY_HARD], None, 2),
        ([(40, 0, 1), (140, 0, 4)], None, 2),
        ([EASY, BRIEFLY_HARD, EASY], [EASY, HARD], 1),
        ([(60, column % 4, column + 1) for column in range(0, 18, 3)], None, 1),
    ],
    ids=["for long", "to the end of the file", "once forgotten", "as the validation data is", "again and again"],
)
def test_a_rollback_gives_way_to_data_that_gets_harder(sections, val, epochs, tmp_path, capsys):
    config, task = regression(tmp_path, "guarded", sections, val, training__epochs=epochs)
    guarded = jtrain.fit(config, task=task)
    assert len(events(config, "give_way")) == len(events(config, "rollback")) > 0 and not events(config, "pass_over")
    assert len(logged(config)) == guarded.step and not any(logged(config, "skipped"))
    assert "rollbacks that gave way to harder data" in capsys.readouterr().out
    unguarded = jtrain.fit(support.variant(config, tmp_path / "unguarded", **UNGUARDED), task=task)
    assert_same_tensors(guarded.weights, unguarded.weights, atol=1e-6)


@pytest.mark.slow
def test_bad_data_is_trained_on_when_the_rollbacks_are_used_up(tmp_path):
    sections = [EASY, BRIEFLY_HARD, EASY, (20, 2, 3), EASY]
    config, task = regression(tmp_path, "run", sections, guards__max_rollbacks=1)
    jtrain.fit(config, task=task)
    assert {(event["first"], event["step"]) for event in events(config, "pass_over")} == {(51, 80)}
    assert [event["first"] for event in events(config, "give_way")] == [141]
    with pytest.raises(jtrain.TrainingError, match="spiked at step 70, after 0 rollbacks"):
        jtrain.fit(support.variant(config, tmp_path / "none", guards__max_rollbacks=0), task=task)


def diverging(tmp_path, name, lr, **changes):
    """Learns its task, and goes on at `lr`. Above 1, each step overshoots by more than it corrects."""
    config, task = regression(tmp_path, name, [(300, 0, 1)], [EASY], training__grad_clip=0, training__max_steps=40)
    jtrain.fit(config, task=task)
    return support.variant(config, tmp_path / name, optimizer__lr=lr, training__max_steps=140, **changes), task


def test_a_run_that_diverges_goes_on_at_a_lower_rate_and_loses_no_data(tmp_path, capsys):
    config, task = diverging(tmp_path, "guarded", 1.5)
    guarded = jtrain.fit(config, task=task)
    assert "learning rate lowered to 0.5 times its setting" in capsys.readouterr().out
    (lowered,) = (event["step"] for event in events(config, "lower_rate"))
    assert logged(config, "lr")[40:] == pytest.approx([1.5] * (lowered - 40) + [0.75] * (140 - lowered))
    assert not events(config, "pass_over")
    unguarded, _ = diverging(tmp_path, "unguarded", 1.2, **UNGUARDED)
    assert guarded.val_loss < 1e-6 < 1e6 < jtrain.fit(unguarded, task=task).val_loss

    jtrain.fit(support.variant(config, tmp_path / "guarded", training__max_steps=141), task=task)
    jtrain.fit(support.variant(config, tmp_path / "guarded", training__max_steps=142, optimizer__lr=0.3), task=task)
    assert logged(config, "lr")[-2:] == pytest.approx([0.75, 0.3])


@pytest.mark.slow
def test_a_run_that_no_lower_rate_saves_fails(tmp_path):
    config, task = diverging(tmp_path, "run", 200.0)
    with pytest.raises(jtrain.TrainingError, match="after 3 rollbacks"):
        jtrain.fit(config, task=task)
    assert [event["factor"] for event in events(config, "lower_rate")] == [1 / 2, 1 / 8, 1 / 64]
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["40"]


@pytest.mark.slow
@pytest.mark.parametrize("sections", [[EASY, HARD], [EASY, BRIEFLY_HARD, EASY]], ids=["harder", "bad"])
def test_a_run_that_is_stopped_on_its_way_back_to_a_spike_ends_the_same(sections, tmp_path):
    whole, task = regression(tmp_path, "whole", sections)
    broken = support.variant(whole, tmp_path / "broken")
    with jtrain.build(broken, task=task) as trainer:
        next(report for report in trainer.steps() if report.step == 30 and events(broken, "rollback"))
        trainer.save()
    assert_same_tensors(jtrain.fit(broken, task=task).weights, jtrain.fit(whole, task=task).weights)
    assert events(broken, "complete")[0]["guards"] == events(whole, "complete")[0]["guards"]


@pytest.mark.slow
def test_a_rollback_to_where_the_data_was_changed_finds_its_cause(tmp_path):
    config, task = regression(tmp_path, "run", [(10, 2, 1)])
    jtrain.fit(config, task=task)
    config, task = regression(tmp_path, "run", [EASY, HARD], training__allow_changed_inputs=True, training__epochs=2)
    with jtrain.build(config, task=task) as trainer:
        assert len(list(itertools.islice(trainer.steps(), 300))) == 70 + 140
    assert [event["first"] for event in events(config, "give_way")] == [71]


@pytest.mark.slow
def test_measuring_a_spike_changes_no_state_on_a_mesh_with_loss_scaling(use_devices, tmp_path):
    use_devices(2)
    config, task = regression(
        tmp_path, "guarded", [EASY, HARD], training__mixed_precision="fp16", sharding__zero_stage=3
    )
    guarded = jtrain.fit(config, task=task)
    unguarded = jtrain.fit(support.variant(config, tmp_path / "unguarded", **UNGUARDED), task=task)
    assert events(config, "give_way")
    assert_same_tensors(guarded.weights, unguarded.weights, atol=1e-6)


def test_a_hooks_rollback_leaves_out_the_last_steps(tmp_path):
    config, task = regression(tmp_path, "run", [EASY])
    hooks = [lambda event: jtrain.Action.ROLL_BACK if event["type"] == "step" and event["step"] == 45 else None]
    jtrain.fit(config, task=task, hooks=hooks)
    assert [(event["first"], event["step"]) for event in events(config, "pass_over")] == [(26, 45)]


def test_a_hooks_numbers_may_have_any_name(tmp_path, capsys):
    config, task = regression(tmp_path, "run", [(3, 0, 1)])
    numbers = {"timestamp": 1.5, "type": 2, "step": 7}
    jtrain.fit(config, task=task, hooks=[lambda event: numbers if event["type"] == "step" else None])
    assert [(event["step"], event["scalars"]) for event in events(config, "scalars")] == [
        (i, numbers) for i in (1, 2, 3)
    ]
    assert events(config, "complete") and "turned off" not in capsys.readouterr().err


@pytest.mark.slow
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


@pytest.mark.slow
def test_going_on_with_harder_data_starts_the_statistics_anew(run_on, tmp_path):
    jtrain.fit(config := run_on("run", counting(160, 3)))
    harder = {"data__train": write_jsonl(tmp_path / "harder.jsonl", poison(160)), "training__max_steps": 140}
    jtrain.fit(support.variant(config, tmp_path / "run", training__allow_changed_inputs=True, **harder))
    assert (
        logged(config)[100] > 10 * logged(config)[99]
        and not events(config, "outlier")
        and not events(config, "rollback")
    )


@pytest.mark.slow
@pytest.mark.parametrize("steps", [5, 30])
def test_ruined_weights_are_neither_saved_over_good_ones_nor_called_a_success(steps, make_config, tmp_path):
    support.train_until(make_config(training__max_steps=steps), 1)
    with pytest.raises(jtrain.TrainingError, match="not finite"):
        jtrain.fit(make_config(training__max_steps=steps, optimizer__lr=1e38, training__save_interval=3))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["1"] and not (
        tmp_path / "run/final"
    ).exists()
