"""Runs that a release stored (see `stored/write_runs.py`), against the same runs as that release finished them."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp
from stored.write_runs import FOLDER, STOPPED_AT, arguments
from support import read_jsonl, read_tensors

import jtrain
from jtrain.main import main

# Relative to an array's largest value. They leave room for another JAX or CPU, which sums in another order.
TOLERANCES = {
    "version-1": 5e-4,  # with an epsilon of 1e-8, Adam blows up the rounding error in a gradient that is nearly zero
    "qlora": 1e-5,
    "task": 1e-5,
    "bf16-state": 2e-2,  # a few values may round the other way
}
DROPPED_NAMES = {"hooks/SpikeGuard/high_steps", "hooks/SpikeGuard/just_restored"}
"""They described a spike that was under way. `high` has replaced them, and they are ignored when read."""


class Run(NamedTuple):
    """Reads a run directory with no help from jtrain."""

    path: Path

    @property
    def checkpoint(self):
        return max((self.path / "checkpoints").glob("[0-9]*"), key=lambda folder: int(folder.name))

    @property
    def metadata(self):
        return json.loads((self.checkpoint / "manifest.json").read_text())["metadata"]

    def arrays(self):
        folder = self.checkpoint / "arrays"
        return ocp.load(folder, {path: np.empty(x.shape, x.dtype) for path, x in ocp.metadata(folder).metadata.items()})

    def hook_states(self):
        return {name: json.loads(state) for name, state in self.metadata["progress"]["hooks"].items()}

    def events(self, kind):
        return [event for event in read_jsonl(self.path / "training_log.jsonl") if event["type"] == kind]

    def stored_losses(self):
        with contextlib.closing(sqlite3.connect(self.path / "metrics.sqlite")) as store:
            return np.array(
                list(store.execute("SELECT step, value FROM metrics WHERE name = 'loss' ORDER BY 1")), float
            )

    def stored_names(self):
        """The keys of the JSON files, of the hooks' states and of the last event of each type."""
        files = ("config.json", "training_state.json", "final/jtrain.json")
        documents = {name: json.loads((self.path / name).read_text()) for name in files}
        documents["manifest.json"] = json.loads((self.checkpoint / "manifest.json").read_text()) | {"files": None}
        documents["hooks"] = self.hook_states()
        documents["events"] = {event["type"]: event for event in read_jsonl(self.path / "training_log.jsonl")}
        return set(key_paths(documents))


def key_paths(tree, prefix=""):
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from key_paths(value, f"{prefix}{key}/")


@contextlib.contextmanager
def inside_stored_run(name, folder):
    shutil.unpack_archive(FOLDER / f"{name}.tar.gz", folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("JTRAIN_HOME", str(folder / "home"))
        yield


@pytest.fixture(scope="module", params=STOPPED_AT)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def resumed(name, tmp_path_factory):
    with inside_stored_run(name, tmp_path_factory.mktemp(name)):
        assert jtrain.fit(jtrain.load_config("config.yaml"), **arguments(name)).status == "complete"
        return Run(Path("run").resolve())


@pytest.fixture(scope="module")
def unbroken(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"{name}-unbroken")
    shutil.unpack_archive(FOLDER / f"{name}.unbroken.tar.gz", folder, filter="data")
    return Run(folder / "run")


def assert_same_arrays(actual, expected, tolerance):
    assert expected and {key: x.dtype for key, x in actual.items()} == {key: x.dtype for key, x in expected.items()}
    for key in expected:
        got, wanted = actual[key].astype(np.float64), expected[key].astype(np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest, err_msg=key, strict=True)


def test_every_archive_is_tested():
    assert {path.name.split(".")[0] for path in FOLDER.glob("*.tar.gz")} == STOPPED_AT.keys()


def test_the_commands_open_it(name, tmp_path, capsys):
    with inside_stored_run(name, tmp_path):
        assert main(["runs", "--json"]) == main(["report", "run"]) == 0
    assert '"interrupted"' in capsys.readouterr().out


def test_it_resumes_to_the_losses_of_the_release(name, resumed, unbroken):
    assert [event["step"] for event in resumed.events("resume")] == [STOPPED_AT[name]]
    tolerance = 1e-3 if name == "bf16-state" else 1e-5
    for kind, field in (("step", "loss"), ("step", "grad_norm"), ("step", "lr"), ("eval", "val_loss")):
        actual, expected = (
            np.array([event[field] for event in run.events(kind)], float) for run in (resumed, unbroken)
        )
        np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=field)
    np.testing.assert_allclose(resumed.stored_losses(), unbroken.stored_losses(), rtol=tolerance)


def test_it_resumes_to_the_weights_of_the_release(name, resumed, unbroken):
    assert_same_arrays(read_tensors(resumed.path / "final"), read_tensors(unbroken.path / "final"), TOLERANCES[name])


def test_it_resumes_to_the_checkpoint_of_the_release(name, resumed, unbroken):
    """The optimiser's moments, the guards' statistics and the loss scale, under the same paths."""
    actual, expected = resumed.arrays(), unbroken.arrays()
    assert expected.keys() - actual.keys() == set()
    assert_same_arrays({path: actual[path] for path in expected}, expected, TOLERANCES[name])

    # Stochastic rounding takes its noise from an array's path. With other noise, less than half would be equal.
    rounded = [path for path in expected if expected[path].dtype.name == "bfloat16"]
    assert bool(rounded) == (name == "bf16-state")
    assert [path for path in rounded if np.mean(actual[path] == expected[path]) < 0.75] == []


def test_hooks_go_on_from_their_stored_state(resumed, unbroken):
    """Their counts and running means would differ if they had started anew."""
    actual = resumed.hook_states()
    for hook, state in unbroken.hook_states().items():
        expected = {key: value for key, value in state.items() if f"hooks/{hook}/{key}" not in DROPPED_NAMES}
        assert {key: actual[hook][key] for key in expected} == pytest.approx(expected, rel=1e-4), hook


def test_a_streak_of_steps_that_are_not_finite_goes_on(tmp_path):
    """A finite step clears this count, so the run's end cannot show that it was restored."""
    with inside_stored_run("task", tmp_path):
        config = jtrain.load_config("config.yaml")
        config.guards.max_non_finite = 2
        with pytest.raises(jtrain.TrainingError, match="2 steps up to step 31"):
            jtrain.fit(config, **arguments("task"))


def test_what_is_written_today_has_the_names_of_the_release(resumed, unbroken):
    assert unbroken.stored_names() - resumed.stored_names() - DROPPED_NAMES == set()
    # It is compared as a whole, so one more field would refuse every stored run.
    assert resumed.metadata["identity"].get("architecture") == unbroken.metadata["identity"].get("architecture")
