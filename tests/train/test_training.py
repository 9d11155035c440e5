"""The arithmetic of a run, through the public API."""

import json

import jax
import ml_dtypes
import numpy as np
import numpy_model
import pytest
import safetensors.numpy
import support
from support import assert_same_tensors, events, final_tensors, logged, read_jsonl, read_tensors, write_jsonl

import jtrain
from jtrain.train.optimizer import Schedule

PLAIN_SGD = {"optimizer__name": "sgd", "optimizer__lr": 1, "training__grad_clip": 0, "training__shuffle": False}


@pytest.fixture(scope="module")
def eight_rows(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "eight.jsonl", support.ragged_records(8))


@pytest.fixture(scope="module")
def one_step(base, eight_rows, tmp_path_factory):
    """Eight rows in one batch. With plain SGD at rate 1, the change in the weights is the gradient."""
    config = support.make_config(base, eight_rows, tmp_path_factory.mktemp("run"), data__batch_size=8, **PLAIN_SGD)
    jtrain.fit(config)
    return config


def test_every_target_weighs_the_same(one_step, base, eight_rows):
    records = read_jsonl(eight_rows)
    expected = numpy_model.mean_loss(base, records)
    assert logged(one_step) == pytest.approx([expected], abs=1e-5)
    assert abs(np.mean([numpy_model.mean_loss(base, [record]) for record in records]) - expected) > 1e-3


def test_each_tensors_gradient_matches_finite_differences(one_step, base, eight_rows):
    before, after, records = read_tensors(base), final_tensors(one_step), read_jsonl(eight_rows)
    for name in before:
        gradient = before[name].astype(np.float64) - after[name]
        nudge = 1e-4 * gradient / np.linalg.norm(gradient)
        up, down = (numpy_model.mean_loss(base, records, before | {name: before[name] + s * nudge}) for s in (1, -1))
        assert (up - down) / 2e-4 == pytest.approx(np.linalg.norm(gradient), rel=1e-3), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "changes"),
    [
        (1, {"data__batch_size": 4, "training__gradient_accumulation": 2, "memory__remat": "full"}),
        (1, {"data__batch_size": 1, "training__gradient_accumulation": 8, "memory__remat": "selective"}),
        (2, {"data__batch_size": 3, "training__gradient_accumulation": 3}),
        (1, {"data__batch_size": 2, "data__seq_len": 128, "data__packing": True}),
        (2, {"data__batch_size": 2, "data__seq_len": 128, "data__packing": True, "kernels__attention": "pallas"}),
    ],
    ids=["4x2", "1x8", "3x3 on two devices", "packed", "packed with Pallas"],
)
def test_one_gradient_however_the_rows_are_dealt(devices, changes, one_step, eight_rows, make_config, use_devices):
    use_devices(devices)
    config = make_config(data__train=eight_rows, **PLAIN_SGD, **changes)
    jtrain.fit(config)
    for field in ("loss", "grad_norm", "tokens", "targets"):
        assert logged(config, field) == pytest.approx(logged(one_step, field), abs=1e-5)
    assert_same_tensors(final_tensors(config), final_tensors(one_step), atol=1e-5)


def test_clipping_scales_the_whole_gradient(one_step, base, eight_rows, make_config):
    config = make_config(data__train=eight_rows, data__batch_size=8, **PLAIN_SGD | {"training__grad_clip": 0.5})
    jtrain.fit(config)
    (norm,), before, unclipped = logged(config, "grad_norm"), read_tensors(base), final_tensors(one_step)
    assert norm > 1
    expected = {name: before[name] + (unclipped[name] - before[name]) * 0.5 / norm for name in before}
    assert_same_tensors(final_tensors(config), expected, atol=1e-6)


@pytest.mark.slow
def test_a_short_last_step_is_a_plain_batch_of_its_rows(make_config, base, data):
    config = make_config(
        data__batch_size=1, training__gradient_accumulation=4, optimizer__lr=0, training__shuffle=False
    )
    jtrain.fit(config)
    records = read_jsonl(data)
    expected = [numpy_model.mean_loss(base, records[first : first + 4]) for first in (0, 4, 8)]
    assert logged(config) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_trainer_gives_the_same_losses_with_pallas_in_bf16(make_config, capsys):
    losses = []
    for backend in ("xla", "pallas"):
        changes = {"data__packing": True, "data__seq_len": 64, "data__batch_size": 1, "kernels__attention": backend}
        config = make_config(backend, training__mixed_precision="bf16", training__max_steps=6, **changes)
        jtrain.fit(config)
        assert events(config, "config")[0]["kernels"]["attention"] == backend
        losses.append(logged(config))
    assert losses[1] == pytest.approx(losses[0], abs=0.01)
    assert "interpreted" in capsys.readouterr().err


@pytest.mark.slow
def test_small_updates_add_up_under_bf16(make_config, base):
    """Each step takes 1e-4 off a matrix, which bf16 would round away. Norms and biases do not decay."""
    no_gradient = {"optimizer__eps": 1e30, "optimizer__lr": 1e-4, "optimizer__weight_decay": 1}
    config = make_config(training__mixed_precision="bf16", training__max_steps=200, **no_gradient)
    jtrain.fit(config)
    expected = {name: x * (0.9999**200 if x.ndim == 2 else 1) for name, x in read_tensors(base).items()}
    assert_same_tensors(final_tensors(config), expected, atol=1e-5)


@pytest.mark.slow
def test_z_loss_changes_the_gradient_but_not_the_logged_loss(one_step, eight_rows, make_config):
    config = make_config(data__train=eight_rows, data__batch_size=8, training__z_loss=0.1, **PLAIN_SGD)
    jtrain.fit(config)
    assert logged(config) == pytest.approx(logged(one_step))
    assert logged(config, "grad_norm")[0] > 1.01 * logged(one_step, "grad_norm")[0]


def test_a_step_that_is_not_finite_changes_nothing(make_config, tmp_path):
    model = support.write_model(tmp_path / "model", tie_word_embeddings=False)
    tensors = read_tensors(model)
    tensors["model.embed_tokens.weight"][270] = np.inf
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    good, bad = support.ragged_records(2), {"input_ids": [1, 270, 2, 3]}
    runs = {}
    for name, records in (("clean", good), ("poisoned", [good[0], bad, good[1]]), ("hopeless", [bad] * 12)):
        train = write_jsonl(tmp_path / f"{name}.jsonl", records)
        runs[name] = make_config(
            name, model__path=model, data__train=train, data__batch_size=1, training__shuffle=False
        )
    jtrain.fit(runs["clean"])
    jtrain.fit(runs["poisoned"])
    assert_same_tensors(final_tensors(runs["poisoned"]), final_tensors(runs["clean"]))
    assert [event["step"] for event in events(runs["poisoned"], "skip")] == [2]
    assert logged(runs["poisoned"])[1] is None
    with pytest.raises(jtrain.TrainingError, match="not finite"):
        jtrain.fit(runs["hopeless"])
    assert events(runs["hopeless"], "failed") and not (tmp_path / "hopeless/final").exists()


def test_each_step_is_compiled_once(make_config, data, caplog):
    config = make_config(data__val=data, training__epochs=2, training__save_interval=2)
    with jax.log_compiles():
        jtrain.fit(config)
    compiled = [record.getMessage() for record in caplog.records if "Finished XLA compilation" in record.getMessage()]
    assert [sum(name in message for message in compiled) for name in ("train_step", "eval_step")] == [1, 1]
    assert [event["step"] for event in events(config, "eval")] == [0, 2, 4, 6]


def test_final_and_best_hold_the_validated_weights(make_config, data, base, tmp_path):
    held_out = write_jsonl(tmp_path / "val.jsonl", support.ragged_records(5, seed=1))
    config = make_config(data__val=held_out, training__max_steps=12, training__eval_interval=2)
    result = jtrain.fit(config)
    losses = [event["val_loss"] for event in events(config, "eval")]
    assert min(losses[1:]) < losses[-1], "the run must overfit for best/ to differ"
    for folder, loss in (
        (base, result.initial_val_loss),
        ("run/final", result.val_loss),
        ("run/best", min(losses[1:])),
    ):
        assert numpy_model.mean_loss(tmp_path / folder, read_jsonl(held_out)) == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
def test_an_adapter_added_to_its_base_gives_the_validation_loss(make_config, data, base):
    result = jtrain.fit(config := make_config(data__val=data, lora__rank=4, lora__alpha=12, optimizer__lr=1e-2))
    adapter, merged = final_tensors(config), read_tensors(base)
    for name in [name for name in merged if name.endswith("proj.weight")]:
        a, b = (adapter.pop(f"base_model.model.{name[:-7]}.lora_{side}.weight") for side in "AB")
        merged[name] += 3 * b @ a
    assert not adapter
    assert result.val_loss < result.initial_val_loss - 0.1
    assert numpy_model.mean_loss(base, read_jsonl(data), merged) == pytest.approx(result.val_loss, abs=1e-5)


@pytest.mark.slow
def test_a_sharded_bf16_model_comes_back_unchanged_and_able_to_stop(make_config, tmp_path):
    model = support.write_model(tmp_path / "model", dtype=ml_dtypes.bfloat16)
    tensors = read_tensors(model)
    (model / "model.safetensors").unlink()
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({name: tensors[name] for name in shards if shards[name] == shard}, model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    train = write_jsonl(tmp_path / "chat.jsonl", [support.chat("a", "b")])
    jtrain.fit(config := make_config(model__path=model, data__train=train, optimizer__lr=0))
    exported = final_tensors(config)
    assert {name: x.tobytes() for name, x in exported.items()} == {name: x.tobytes() for name, x in tensors.items()}
    end_of_turn, end_of_text = 258, 256
    generation = json.loads((tmp_path / "run/final/generation_config.json").read_text())
    assert generation["eos_token_id"] == [end_of_turn, end_of_text]


@pytest.mark.slow
def test_a_bf16_export_keeps_updates_that_are_smaller_than_its_last_bit(make_config, data, tmp_path):
    model = support.write_model(tmp_path / "model", dtype=ml_dtypes.bfloat16)
    result = jtrain.fit(make_config(model__path=model, data__val=data, optimizer__lr=4e-5))
    assert result.initial_val_loss - result.val_loss > 0.03
    assert numpy_model.mean_loss(tmp_path / "run/final", read_jsonl(data)) == pytest.approx(result.val_loss, abs=0.004)


@pytest.mark.slow
def test_a_new_model_learns(tmp_path):
    config = jtrain.load_config(support.ROOT / "configs/tiny.py")
    config.training.output_dir, config.training.max_steps = str(tmp_path), 12
    result = jtrain.fit(config)
    assert result.initial_val_loss == pytest.approx(np.log(259), abs=0.2)
    assert result.val_loss < 4


@pytest.mark.slow
def test_a_hook_stops_the_run_and_a_broken_tracker_does_not(make_config, capsys):
    class Broken:
        def record(self, event):
            raise OSError("no space")

    def stop_at_two(event):
        return jtrain.Action.STOP if event["type"] == "step" and event["step"] == 2 else None

    result = jtrain.fit(make_config(), hooks=[stop_at_two], trackers=[Broken()])
    assert (result.status, result.step) == ("complete", 2)
    assert (jtrain.fit(make_config()).step, jtrain.fit(make_config(training__epochs=2)).step) == (2, 6)
    assert "Broken failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "warmup", "expected"),
    [
        ("constant", 0, [1] * 10),
        ("linear", 2, [0.5, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8]),
        ("cosine", 2, [0.5, 1, *((1 + np.cos(np.pi * np.arange(8) / 8)) / 2)]),
        ("wsd", 2, [0.5, 1, 1, 1, 1, 1, 1, 1, 1, 0.5]),
        ("cosine", 10, np.arange(1, 11) / 10),
    ],
)
def test_schedules(kind, warmup, expected):
    np.testing.assert_allclose(Schedule(kind, 1.0, warmup, 10)(np.arange(10)), expected, atol=1e-6)
