import functools
import gc
import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import pytest
import support

import jtrain
from jtrain.parallel.layout import Layout

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000)  # tracing makes millions of small objects, and collecting as often as usual slows it


def pytest_addoption(parser):
    parser.addoption("--sequences", type=int, default=4, help="how many random ones test_sequences.py runs")
    parser.addoption("--tiny", action="store_true", help="these peers' tests have only tiny models, so compile quickly")


def pytest_configure(config):
    """Tiny models spend their time compiling. The peers' tests run real ones, with the code that users get."""
    has_real_models = any(folder in argument for argument in config.args for folder in ("peers", "gpu_compile"))
    if config.getoption("--tiny") or not has_real_models:
        older_emitters = " --xla_cpu_use_fusion_emitters=false" if jax.__version__.startswith("0.10.") else ""
        os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0{older_emitters}"


@pytest.fixture(scope="session", autouse=True)
def _caches(tmp_path_factory):
    """Tests that build the same step compile it once, across workers and subprocesses."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["JTRAIN_CACHE_DIR"] = str(root / "cache")
    os.environ["JTRAIN_HOME"] = str(root / "home")
    options = {"jax_compilation_cache_dir": str(root / "compiled"), "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def _one_device_unless_asked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Layout, "local", lambda: Layout.of(jax.devices()[:1]))
        yield


@pytest.fixture
def use_devices(monkeypatch):
    return lambda count, hosts=1: monkeypatch.setattr(Layout, "local", lambda: Layout.of(jax.devices()[:count], hosts))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny pretrained Qwen2. Tests must not change it."""
    return support.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return support.write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", support.ragged_records(10))


@pytest.fixture(scope="session")
def one_device_run(base, tmp_path_factory):
    """Five uneven rows in micro-batches of 3 and 2, which no mesh divides, with a gradient that is clipped."""
    folder = tmp_path_factory.mktemp("one_device")
    train, val = (support.write_jsonl(folder / f"{n}.jsonl", support.ragged_records(n, seed=n)) for n in (5, 3))
    shape = {"data__batch_size": 3, "training__gradient_accumulation": 2, "training__epochs": 3}

    @functools.cache
    def run(method):
        # A larger epsilon keeps Adam from blowing up the rounding error in gradients that are really zero.
        changes = shape | support.METHODS[method] | {"data__val": val, "optimizer__eps": 1e-5}
        jtrain.fit(config := support.make_config(base, train, folder / method, **changes))
        return config

    return run


@pytest.fixture(scope="session")
def one_device_objective(base, tmp_path_factory):
    @functools.cache
    def run(name):
        jtrain.fit(
            config := support.objective_config(name, base, tmp_path_factory.mktemp(name), **support.OBJECTIVES[name])
        )
        return config

    return run


@pytest.fixture
def make_config(base, data, tmp_path):
    """`make_config(data__batch_size=4)` sets `data.batch_size` on a run of the tiny model."""
    return lambda run="run", **changes: support.make_config(base, data, tmp_path / run, **changes)
