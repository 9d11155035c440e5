import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import pytest
import support

from jtrain.assemble.program import Machine

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def _caches(tmp_path_factory):
    """Tests that build the same step compile it once, across workers and subprocesses."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["JTRAIN_CACHE_DIR"] = str(root / "cache")
    options = {"jax_compilation_cache_dir": str(root / "compiled"), "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def _one_device_unless_asked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Machine, "local", lambda: Machine.of(jax.devices()[:1]))
        yield


@pytest.fixture
def use_devices(monkeypatch):
    return lambda count: monkeypatch.setattr(Machine, "local", lambda: Machine.of(jax.devices()[:count]))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny pretrained Qwen2. Tests must not change it."""
    return support.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return support.write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", support.ragged_records(10))


@pytest.fixture
def make_config(base, data, tmp_path):
    """`make_config(data__batch_size=4)` sets `data.batch_size` on a run of the tiny model."""
    return lambda run="run", **changes: support.make_config(base, data, tmp_path / run, **changes)
