"""Updates that are smaller than the gap between two bf16 values."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import logged

import jtrain
from jtrain.kernels.rounding import round_master
from jtrain.main import main
from jtrain.run import checkpoint_files


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_small_update_shows_on_average(dtype):
    start = np.random.default_rng(0).uniform(1, 1.9, 1 << 16).astype(dtype).astype(np.float32)
    gap = float(jnp.finfo(dtype).eps)
    moved = start + gap * np.random.default_rng(1).uniform(0, 0.2, start.shape).astype(np.float32)
    rounded = round_master(moved, dtype)
    assert set(rounded - start) == {0, gap}
    assert (rounded - start).mean() == pytest.approx(0.1 * gap, rel=0.05)
    np.testing.assert_array_equal(jax.jit(round_master, static_argnums=1)(-moved, dtype), round_master(-moved, dtype))
    np.testing.assert_array_equal(round_master(start, dtype), start)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """In fp32 and in bf16, on one batch again and again, from a base in bf16."""
    folder = tmp_path_factory.mktemp("rounding")
    base = support.write_model(folder / "base", dtype=jnp.bfloat16)
    data = support.write_jsonl(folder / "train.jsonl", support.ragged_records(4))
    exact = support.make_config(base, data, folder / "fp32", optimizer__lr=2e-5, training__epochs=4)
    narrow = support.variant(exact, folder / "bf16", training__mixed_precision="bf16", data__val=data)
    jtrain.fit(exact)
    jtrain.fit(narrow)
    return exact, narrow


def fall(config):
    return logged(config)[0] - logged(config)[-1]


@pytest.mark.slow
def test_the_loss_falls_as_it_does_in_fp32(runs):
    exact, narrow = runs
    assert fall(narrow) == pytest.approx(fall(exact), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["cast once", "gathered"])
def test_so_it_does_however_the_weights_come(way, runs, tmp_path, monkeypatch, use_devices):
    exact, narrow = runs
    if way == "cast once":
        support.change_remat(monkeypatch, unroll=True)
    else:
        use_devices(2)
    jtrain.fit(config := support.variant(narrow, tmp_path, data__val=None, sharding__zero_stage=3))
    assert fall(config) == pytest.approx(fall(exact), rel=0.15)


def evaluated(capsys, *arguments):
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.mark.slow
def test_the_checkpoint_and_the_export_are_the_model_that_was_validated(runs, tmp_path, capsys):
    _, narrow = runs
    run, validated = narrow.training.output_dir, support.events(narrow, "eval")[-1]["val_loss"]
    exported = support.variant(narrow, tmp_path, model__path=f"{run}/final")
    assert evaluated(capsys, run) == pytest.approx(validated, abs=1e-5)
    assert evaluated(capsys, *support.flags(exported)) == pytest.approx(validated, abs=5e-3)  # its norms are in bf16


def test_a_checkpoint_of_the_first_release_keeps_its_nearest_values(runs, tmp_path, capsys):
    _, narrow = runs
    run = shutil.copytree(narrow.training.output_dir, tmp_path / "run")
    stored = json.loads((path := Path(run, "checkpoints", "4", checkpoint_files.NAME)).read_text())
    del stored["metadata"]["rounding"]
    path.write_text(json.dumps(checkpoint_files.contents(stored["metadata"], stored["files"])))
    for name in ("bfloat16", "float32"):
        assert main(["export", str(run), str(tmp_path / name), f"--dtype={name}"]) == 0
    nearest = {name: x.astype(jnp.bfloat16) for name, x in support.read_tensors(tmp_path / "float32").items()}
    assert all((x == nearest[name]).all() for name, x in support.read_tensors(tmp_path / "bfloat16").items())
    capsys.readouterr()
    exported = support.variant(narrow, tmp_path / "unused", model__path=tmp_path / "bfloat16")
    assert evaluated(capsys, run) == pytest.approx(evaluated(capsys, *support.flags(exported)), abs=5e-3)
