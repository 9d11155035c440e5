"""What the tests of a run on disk share."""

import contextlib
import itertools
import os

import jax
import numpy as np
import pytest

from jtrain.run import checkpoint_files

STATE = {"a": np.arange(4096, dtype=np.float32), "b": np.ones(4096, np.float32)}


def save(saved, step, in_background=True):
    saved.start_saving(step, jax.device_put(STATE), {"progress": {"step": step}}, True, in_background)
    assert saved.collect(wait=True) == step
    saved.wait_for_pruning()


def snapshot(folder):
    return {name: (folder / name).read_bytes() for name in checkpoint_files.file_names(folder)}


def names_in(folder):
    return [path.name for path in folder.iterdir()]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(point):
    """From that change to a directory on, nothing more happens to any, so no clearing up does either."""
    calls = itertools.count()

    def dying(function):
        def call(*arguments, **options):
            if next(calls) >= point:
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir", "link"):
            patch.setattr(os, name, dying(getattr(os, name)))
        yield
