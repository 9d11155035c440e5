"""What a save holds, reads and waits for, and what is left when one fails."""

import errno
import gc
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import support
from support import assert_same_tensors, events, final_tensors

import jtrain
from jtrain import api
from jtrain.hf.load import file_tensors
from jtrain.parallel.layout import is_offloaded
from jtrain.parameters import Kind, Parameter
from jtrain.run import arrays, checkpoint_files, checkpoints
from jtrain.run.checkpoints import Checkpoints

# In a process of its own, because a peak cannot be reset everywhere.
MEASURING = """
import pathlib, resource, sys, jax, jax.numpy as jnp
from jtrain.run.checkpoints import Checkpoints
def save(step, state):
    saved = Checkpoints(pathlib.Path(sys.argv[1]))
    saved.start_saving(step, state, {}, prune=False, in_background=False)
    saved.collect(wait=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
state = jax.block_until_ready({str(n): jnp.full((1024, 8192), n + 0.5) for n in range(16)})
before = save(1, {"small": jnp.ones(3)})
print((save(2, state) - before) / sum(x.nbytes for x in state.values()))
"""


def save(saved, step, state, prune=False, in_background=False):
    saved.start_saving(step, state, {"val_loss": None}, prune, in_background)
    assert saved.collect(wait=True) == step


@pytest.mark.slow
def test_a_save_raises_the_peak_by_less_than_half_the_state(tmp_path):
    shown = subprocess.run([sys.executable, "-c", MEASURING, tmp_path], check=True, capture_output=True, text=True)
    assert float(shown.stdout) < 0.5


@pytest.mark.slow
def test_a_run_that_saves_in_groups_resumes_to_the_same_weights(one_device_run, tmp_path, monkeypatch):
    reference, sizes, write = one_device_run("full"), [], arrays.ocp.partial.save

    def counting(folder, group):
        sizes.append(sum(array.nbytes for array in group.values()))
        write(folder, group)

    monkeypatch.setattr(arrays, "SMALLEST_GROUP_BYTES", 1 << 19)
    monkeypatch.setattr(arrays.ocp.partial, "save", counting)
    support.train_until(config := support.variant(reference, tmp_path, data__val=None), 1)
    assert len(sizes) > 1 and max(sizes) <= 1 << 19
    jtrain.fit(config)
    assert events(config, "resume")
    support.assert_same_run(config, reference)


@pytest.mark.slow
def test_the_writer_never_holds_a_buffer_that_a_step_takes_over(make_config, monkeypatch):
    """On a GPU, the step would raise."""
    given, write = [], arrays.ocp.partial.save
    monkeypatch.setattr(arrays.ocp.partial, "save", lambda to, group: given.extend(group.values()) or write(to, group))
    with jtrain.build(make_config(memory__offload="optimizer")) as trainer:
        next(trainer.steps())
        offloaded = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(trainer._state) if is_offloaded(x)}
        trainer.save()
        assert not trainer._outputs.saves_in_background
    assert given and offloaded and not offloaded & {x.unsafe_buffer_pointer() for x in given}


def test_an_export_leaves_no_copy_on_the_host():
    mesh = jax.make_mesh((2,), ("devices",), devices=jax.devices()[:2])
    array = jax.device_put(np.ones((4, 4), np.float32), jax.NamedSharding(mesh, jax.P("devices")))
    assert dict(file_tensors({"w": array}, {"w": Parameter(Kind.MATRIX, (4, 4), ("w",))}))["w"].sum() == 16
    gc.collect()
    assert array._npy_value is None
    np.asarray(array)
    assert array._npy_value is not None


def test_a_save_does_not_wait_for_pruning_and_hashes_each_file_once(tmp_path, monkeypatch):
    hashed, digest, may_delete, delete = [], checkpoint_files.file_digest, threading.Event(), checkpoint_files.delete
    monkeypatch.setattr(checkpoint_files, "file_digest", lambda path: hashed.append(path) or digest(path))
    monkeypatch.setattr(checkpoint_files, "delete", lambda folder: may_delete.wait(60) and delete(folder))
    saved = Checkpoints(tmp_path, keep=2)
    for step in (1, 2, 3):
        save(saved, step, {"x": jax.numpy.ones(3)}, prune=True, in_background=True)
    assert saved.steps() == [1, 2, 3]
    may_delete.set()
    saved.wait_for_pruning()
    assert saved.steps() == [2, 3]
    assert hashed and all(".partial" in str(path) for path in hashed) and len(hashed) == len(set(hashed))


@pytest.mark.slow
@pytest.mark.parametrize("in_background", [False, True])
def test_final_outlives_a_last_checkpoint_that_fails(in_background, make_config, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(api, "saves_in_background", lambda *_: in_background)
    with monkeypatch.context() as patch:
        patch.setattr(*((checkpoints, "write_json") if in_background else (arrays, "write_in_groups")), full)
        with pytest.raises(jtrain.TrainingError, match=r"final is whole(.|\n)*No space left"):
            jtrain.fit(config := make_config())
    trained = final_tensors(config)
    with pytest.raises(jtrain.UserError, match="finished model but no checkpoint"):
        jtrain.fit(make_config(optimizer__lr=0.5))
    assert jtrain.fit(config).status == "complete"
    assert_same_tensors(final_tensors(config), trained)
