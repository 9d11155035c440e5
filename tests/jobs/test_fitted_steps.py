import jax
import numpy as np
import pytest
import support

import jtrain
from jtrain.data import fitting
from jtrain.jobs import fitted_steps
from jtrain.kernels.gpus import Hardware
from jtrain.parallel.layout import Layout


def test_a_run_in_a_smaller_shape_is_the_padded_run(make_config, use_devices, tmp_path, monkeypatch, capsys):
    use_devices(2)
    records = [*support.ragged_records(25), {"input_ids": [7] * 520}]
    changes = {"data__train": support.write_jsonl(tmp_path / "train.jsonl", records), "data__seq_len": 520}
    changes |= {"training__gradient_accumulation": 3, "optimizer__eps": 1e-5, "training__shuffle": False}
    jtrain.fit(padded := make_config("padded", **changes))
    assert "also compiled" not in capsys.readouterr().err  # three steps are not worth it

    monkeypatch.setattr(fitted_steps, "_positions_in_a_compile", lambda built: 0)
    monkeypatch.setattr(fitting, "MOST_SHAPES", 1)
    with jtrain.build(fitted := make_config("fitted", **changes)) as trainer:
        job = trainer._job
        assert [job.batches.at(cursor).fitted is None for cursor in (0, 12, 24)] == [False, False, True]
        before = jax.device_get(trainer._state)
        with monkeypatch.context() as patch:
            patch.setattr(Layout, "hardware", Hardware("NVIDIA L4", (8, 9), 58))
            tried = job.try_largest_step(jax.tree.map(lambda x: x.copy(), trainer._state), job.batches.at(0))
        np.testing.assert_equal(jax.tree.leaves(jax.device_get(tried)), jax.tree.leaves(before))
        list(trainer.steps())
    support.assert_same_run(fitted, padded)
    for ours, theirs in zip(support.logged(fitted, "scalars"), support.logged(padded, "scalars"), strict=True):
        assert ours.keys() == theirs.keys() >= {"loss_by_position", "gradient_variance"}
        for name in theirs:  # the log has null for NaN
            np.testing.assert_allclose(np.float64(ours[name]), np.float64(theirs[name]), 1e-3, strict=True)


@pytest.mark.parametrize(
    ("changes", "longest"),
    [
        ({}, 4096),
        ({"model": support.QWEN2 | support.FAMILIES["mistral"] | {"sliding_window": 100}}, 100),
        ({"lora__rank": 4, "lora__dropout": 0.1}, None),
        ({"loss": lambda log_probs, batch: -log_probs}, None),
        ({"kernels__attention": "cudnn"}, None),
    ],
)
def test_records_are_joined_only_where_that_changes_nothing(changes, longest):
    assert fitted_steps._joins_up_to(support.step_builder(Layout.local(), **changes)) == longest
