"""Two processes with two devices each, on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import support
from jobs.test_task import DATA, Net, loss
from support import assert_same_run, events, flags

import jtrain
from jtrain.run import checkpoint_files
from jtrain.run.checkpoints import Checkpoint

pytestmark = pytest.mark.slow

# Rank 1 sends itself a signal after step 2, from a hook that every run has.
SIGNALLING = """
import os, signal, sys
import jtrain.main
from jtrain.train.hooks import NoiseScale
def hook(self, event):
    if event["type"] == "step" and event["step"] == 2 and os.environ["RANK"] == "1":
        signal.raise_signal({number})
NoiseScale.__call__ = hook
sys.exit(jtrain.main.main())
"""


def environment():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    ours = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PORT": port, "PYTHON": sys.executable}
    return os.environ | ours | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}


def run_both(*configs, number=None):
    program = ["-c", SIGNALLING.format(number=int(number))] if number else ["-m", "jtrain.main"]
    shared, options = environment(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    children = [
        subprocess.Popen([sys.executable, *program, *flags(config)], env=shared | {"RANK": str(rank)}, **options)
        for rank, config in enumerate(configs)
    ]
    try:
        outputs = [child.communicate(timeout=240)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    print(*outputs, sep="\n")
    return [child.returncode for child in children], outputs


def test_the_launch_script_gives_the_one_device_run(one_device_run, tmp_path):
    reference = one_device_run("qlora")
    config = support.variant(reference, tmp_path, sharding__zero_stage=3)
    command = ["timeout", "--kill-after=10", "240", support.ROOT / "scripts/launch.sh", "2", *flags(config)]
    shown = subprocess.run(command, env=environment(), check=True, stdout=subprocess.PIPE, text=True).stdout
    assert_same_run(config, reference)
    assert len(events(config, "config")[0]["devices"]) == 4
    assert len(events(config, "step")) == shown.count("tok/s") == 3
    validated = [[event["val_loss"] for event in events(run, "eval")] for run in (config, reference)]
    assert validated[0] == pytest.approx(validated[1], abs=1e-5)


def test_two_processes_give_the_answers_and_scores_of_one(make_config, tmp_path):
    (tmp_path / "own.py").write_text("def total(completion_ids): return [sum(ids) for ids in completion_ids]")
    changes = {"evaluation__metrics": f"{tmp_path}/own.py:total", "evaluation__best": "total", "training__max_steps": 1}
    changes |= {"generation__temperature": 1, "generation__max_new_tokens": 5, "generation__batch_size": 4}
    jtrain.fit(reference := make_config(data__val_fraction=0.6, **changes))
    config = support.variant(reference, tmp_path / "two", sharding__zero_stage=3)
    assert run_both(config, config)[0] == [0, 0]
    metrics = [[event["metrics"] for event in events(run, "eval")] for run in (config, reference)]
    assert metrics[0] == metrics[1] and metrics[0][1]["total"]["count"] > 4


def test_a_stop_of_one_stops_both_and_one_process_resumes(one_device_run, tmp_path):
    reference = one_device_run("full")
    config = support.variant(reference, tmp_path, data__val=None, sharding__zero_stage=2)
    assert run_both(config, config, number=signal.SIGTERM)[0] == [143, 143]
    assert [event["step"] for event in events(config, "interrupted")] == [2]
    jtrain.fit(config)
    assert_same_run(config, reference)


def test_when_one_dies_the_other_exits(one_device_run, tmp_path):
    config = support.variant(one_device_run("full"), tmp_path, data__val=None, sharding__zero_stage=2)
    (survivor, killed), _ = run_both(config, config, number=signal.SIGKILL)
    assert killed == -signal.SIGKILL and survivor != 0
    assert not events(config, "complete")


@pytest.mark.parametrize(
    ("difference", "cause"), [({"run": "elsewhere"}, "storage is not shared"), ({"optimizer__lr": 1}, "optimizer.lr")]
)
def test_processes_that_do_not_share_a_run_are_refused(difference, cause, make_config):
    codes, outputs = run_both(make_config(), make_config(**difference))
    assert codes == [2, 2] and all(cause in output for output in outputs)


def test_a_task_on_two_processes_whose_result_one_of_them_reads(tmp_path):
    program = f"""
import jax, jtrain, numpy as np
config = jtrain.default_config()
config.training.output_dir, config.sharding.zero_stage = {str(tmp_path)!r}, 3
jtrain.start(config)
from jobs.test_task import DATA, Net, loss
result = jtrain.fit(config, task=jtrain.Task(model=Net(), loss=loss, train=DATA))
if jax.process_index() == 1:
    np.savez({str(tmp_path / "weights.npz")!r}, **result.weights)
"""
    shared = environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    children = [subprocess.Popen([sys.executable, "-c", program], env=shared | {"RANK": rank}) for rank in "01"]
    assert [child.wait(240) for child in children] == [0, 0]
    config = support.variant(jtrain.default_config(), tmp_path / "alone")
    alone = jtrain.fit(config, task=jtrain.Task(model=Net(), loss=loss, train=DATA))
    support.assert_same_tensors(dict(np.load(tmp_path / "weights.npz")), alone.weights, atol=1e-5)


def test_each_process_hashes_the_files_that_it_saved_and_reads_back_its_share(tmp_path):
    tmp_path /= "[2026] project"
    tmp_path.mkdir()
    program = f"""
import json, pathlib, jax, jtrain, numpy as np
jtrain.start(jtrain.default_config())
from jtrain.parallel import layout, processes
from jtrain.run import arrays, checkpoint_files, checkpoints
assert processes.gather_by_coordinator([jax.process_index()]) == [[0], [1]]
folder, hashed, digest = pathlib.Path({str(tmp_path)!r}), [], checkpoint_files.file_digest
checkpoint_files.file_digest = lambda path: hashed.append(str(path)) or digest(path)
arrays.SMALLEST_GROUP_BYTES = 1
sharding = jax.NamedSharding(jax.make_mesh((4,), ("devices",)), jax.P("devices"))
state = {{name: layout.put(np.arange(4096.0, dtype=np.float32), sharding) for name in "ab"}}
state |= {{name: layout.put(np.ones(2048, np.float32), sharding) for name in "cde"}}
read, read_back = arrays.read, []
arrays.read = lambda path, group, alone: read_back.extend(group) or read(path, group, alone=alone)
for step, in_background in (1, False), (2, True):
    saved = checkpoints.Checkpoints(folder / "checkpoints")
    saved.start_saving(step, state, {{}}, prune=False, in_background=in_background)
    saved.collect(wait=True)
(folder / f"{{jax.process_index()}}.json").write_text(json.dumps(hashed))
assert processes.gather("".join(read_back)) == ["cece", "dcdc"]
assert saved.newest().restore(state)["a"].sum() == state["a"].sum()
"""
    shared = environment()
    children = [subprocess.Popen([sys.executable, "-c", program], env=shared | {"RANK": rank}) for rank in "01"]
    assert [child.wait(240) for child in children] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert all(("ocdbt.process_1" in path) == (path in second) for path in first + second)
    for step in "12":
        assert any(f".{step}.partial" in path for path in second)
        folder = tmp_path / "checkpoints" / step
        checkpoint_files.verify(folder)
        wanted = jax.device_put({name: np.zeros(4096, np.float32) for name in "ab"})
        assert all((x == np.arange(4096)).all() for x in Checkpoint(folder, {}).restore(wanted).values())
    # As it would be had Orbax not merged the two processes' parts.
    stored = checkpoint_files.read(folder)
    (folder / "arrays/state/manifest.ocdbt").unlink()
    files = {name: entry for name, entry in stored["files"].items() if not re.match("arrays/state/(d/|manifest)", name)}
    (folder / checkpoint_files.NAME).write_text(json.dumps(checkpoint_files.contents({}, files)))
    assert all((x == np.arange(4096)).all() for x in Checkpoint(folder, {}).restore(wanted).values())


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_each_objective_in_two_processes_equals_one_device(objective, one_device_objective, tmp_path):
    reference = one_device_objective(objective)
    config = support.variant(reference, tmp_path, sharding__zero_stage=3)
    assert run_both(config, config)[0] == [0, 0]
    support.assert_same_objective(config, reference)


def test_two_processes_take_a_run_for_their_teacher(one_device_run, base, tmp_path):
    teacher = one_device_run("full").training.output_dir
    jtrain.fit(reference := support.objective_config("distill", base, tmp_path, objective__teacher=teacher))
    config = support.variant(reference, tmp_path / "both", sharding__zero_stage=3)
    assert run_both(config, config)[0] == [0, 0]
    support.assert_same_objective(config, reference)
