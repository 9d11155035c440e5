"""Choosing kernels by timing, with clocks and GPUs that are made up."""

import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import support

import jtrain
from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.jobs import language
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.kernels import dispatch
from jtrain.kernels.attention import dispatch as attention
from jtrain.kernels.attention.dispatch import ONE_PASS
from jtrain.kernels.dispatch import Backends, KernelMismatch
from jtrain.kernels.gpus import Hardware
from jtrain.kernels.nf4 import dispatch as nf4
from jtrain.kernels.nf4.pallas_triton import TritonNf4
from jtrain.models.remat import Remat
from jtrain.parallel.layout import Layout

H100, BF16 = Hardware("NVIDIA H100", (9, 0)), jnp.dtype("bfloat16")
SECONDS = {"mosaic": 1.0, "pallas": 3.0, "cudnn": 2.0}


@pytest.fixture(autouse=True)
def kernel_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JTRAIN_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture(autouse=True)
def one_pass_on_any_jax(monkeypatch):
    monkeypatch.setattr(attention, "_ONE_PASS_OLDEST_JAX", ())


class Start:
    """One start of a run, whose kernels are just their names. `faults` are raised by a check or by a timing."""

    def __init__(self, check_faults=(), timing_faults=()):
        self.checked, self.timed = [], []
        self._faults = dict(check_faults), dict(timing_faults)
        self.backends = Backends("attention", H100, [*SECONDS, "xla"], str, self._check)

    def _check(self, name):
        self.checked.append(name)
        if name in self._faults[0]:
            raise self._faults[0][name]

    def _seconds(self, name):
        self.timed.append(name)
        if name in self._faults[1]:
            raise self._faults[1][name]
        return SECONDS[name]

    def choose(self):
        return self.backends.choose("auto", self.backends.fastest(self._seconds, "work"))[0]


def test_a_whole_race_is_run_once_and_no_kernel_is_checked_twice():
    first, second = Start(), Start()
    assert first.choose() == first.choose() == second.choose() == "mosaic"
    assert first.checked == first.timed == list(SECONDS)
    assert (second.checked, second.timed) == (["mosaic"], [])


def test_a_kernel_that_failed_its_check_races_once_it_passes(capsys):
    broken = {"mosaic": KernelMismatch("off by 3")}
    first, second = Start(broken), Start(broken)
    assert first.choose() == first.choose() == second.choose() == "cudnn" and not second.timed
    assert capsys.readouterr().err.count("off by 3") == 2
    assert Start().choose() == "mosaic"


@pytest.mark.parametrize("stage", ["check_faults", "timing_faults"])
def test_an_interrupted_race_decides_nothing(stage, kernel_cache):
    with pytest.raises(KeyboardInterrupt):
        Start(**{stage: {"cudnn": KeyboardInterrupt()}}).choose()
    assert not list(kernel_cache.iterdir())


def test_a_race_that_one_could_not_finish_is_not_stored(kernel_cache, capsys):
    assert Start(timing_faults={"mosaic": RuntimeError("RESOURCE_EXHAUSTED")}).choose() == "cudnn"
    assert "RESOURCE_EXHAUSTED" in capsys.readouterr().err and not list(kernel_cache.iterdir())


def test_a_kernel_that_took_the_gpu_down_is_shunned_until_its_marker_is_deleted(kernel_cache, capsys):
    Start({"mosaic": RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")}).choose()
    assert (start := Start()).choose() == "cudnn" and "mosaic" not in start.checked
    (marker,) = kernel_cache.iterdir()
    assert f"Delete {marker} to try it again" in capsys.readouterr().err
    marker.unlink()
    assert Start().choose() == "mosaic"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "hung_seconds", "is_shunned"),
    [(signal.SIGTERM, 90, False), (signal.SIGSEGV, 90, True), (signal.SIGKILL, 0.01, True)],
    ids=["preempted", "crashed", "hung"],
)
def test_only_a_hang_or_a_crash_is_held_against_a_kernel(number, hung_seconds, is_shunned, kernel_cache):
    program = f"""
import resource, time
from jtrain.kernels import dispatch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dispatch.HUNG_SECONDS = {hung_seconds}
with dispatch.on_trial("mosaic", "attention", {str(H100)!r}):
    time.sleep(0.3)
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=support.ROOT) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == -number and len(list(kernel_cache.iterdir())) == 1
    assert Start().choose() == ("cudnn" if is_shunned else "mosaic")
    assert [path.suffix for path in kernel_cache.iterdir()] == [f".{process.pid}" if is_shunned else ".json"]


def test_a_slow_check_that_ends_is_no_hang(monkeypatch, kernel_cache):
    monkeypatch.setattr(dispatch, "HUNG_SECONDS", 0.001)
    with dispatch.on_trial("slow"):
        (marker,) = kernel_cache.iterdir()
        while not marker.stat().st_size:
            os.sched_yield()
    assert not marker.exists()


def chosen_attention(
    monkeypatch, requested, *, one_pass_seconds=None, length=1024, remat="none", deterministic=False, broken=None
):
    """The reported name and the kernel. Without `one_pass_seconds` there is no batch to time them on."""

    def check(kernel, shape):
        if kernel == broken:
            raise KernelMismatch("off by 3")

    monkeypatch.setattr(attention, "load_attention", lambda name, **_: name)
    monkeypatch.setattr(attention, "check_attention", check)
    monkeypatch.setattr(attention, "attention_seconds", lambda kernel, **_: SECONDS.get(kernel, one_pass_seconds))
    step = SimpleNamespace(batch=SimpleNamespace(positions=np.arange(length)[None, None]))
    chooser, usual = KernelChooser(one_pass_seconds and SimpleNamespace(at=lambda _: step)), Settings()
    kernels, training = (
        replace(usual.kernels, attention=requested),
        replace(usual.training, deterministic=deterministic),
    )
    layout, shape = SimpleNamespace(hardware=H100, present=True), attention.AttentionShape(1, length, 2, 1, 64, BF16)
    return chooser.attention(replace(usual, kernels=kernels, training=training), layout, shape, Remat(remat))


@pytest.mark.parametrize("requested", ["auto", "mosaic"])
@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ({}, ONE_PASS),
        ({"length": 256}, "mosaic"),
        ({"length": 256, "one_pass_seconds": 0.9}, ONE_PASS),
        ({"one_pass_seconds": 1.1}, "mosaic"),
        ({"one_pass_seconds": 0.9, "remat": "full"}, "mosaic"),
        ({"one_pass_seconds": 0.9, "deterministic": True}, "mosaic"),
        ({"one_pass_seconds": 0.9, "broken": ONE_PASS}, "mosaic"),
        ({"broken": ONE_PASS}, "mosaic"),
    ],
    ids=str,
)
def test_one_pass_is_taken_only_where_it_is_allowed_right_and_faster(requested, case, kernel, monkeypatch, capsys):
    assert chosen_attention(monkeypatch, requested, **case) == ("mosaic", kernel)
    assert capsys.readouterr().err.count("off by 3") == ("broken" in case)


def test_one_pass_does_not_stand_in_for_a_named_backend_that_fails(monkeypatch):
    with pytest.raises(UserError, match="off by 3"):
        chosen_attention(monkeypatch, "mosaic", broken="mosaic")


def test_runs_with_much_the_same_documents_share_a_race(monkeypatch):
    timed, shape = [], attention.AttentionShape(1, 1024, 2, 1, 16, BF16)
    monkeypatch.setattr(attention, "attention_seconds", lambda name, **work: timed.append(name) or SECONDS[name])

    def is_raced(length, documents, passes):
        timed.clear()
        positions = np.arange(1024)[None] % length
        attention.fastest_attention(Start().backends, shape._replace(documents=documents), positions, passes)
        return bool(timed)

    assert is_raced(128, 9, "saved") and not is_raced(140, 11, "saved")
    assert is_raced(1024, 9, "saved") and is_raced(128, 9, "recomputed")


class WrongWhenFused(TritonNf4):
    def forward(self, x, codes, scales):
        return super().forward(x, codes, scales) * (2 if self.fused else 1)


def test_the_nf4_check_covers_the_fused_product():
    with pytest.raises(KernelMismatch, match="output for 130 tokens, fused"):
        nf4.check_nf4(WrongWhenFused(interpret=True), [(64, 64)], BF16)


@pytest.mark.parametrize("kind", [TritonNf4, WrongWhenFused])
def test_an_nf4_product_is_fused_if_it_is_right_and_faster(kind, monkeypatch, kernel_cache, capsys):
    clock = iter([2.0, 1.0])
    monkeypatch.setattr(nf4, "least_seconds", lambda run: next(clock))
    backends, is_right = (
        Backends("nf4", H100, ["pallas", "xla"], lambda name: kind(interpret=True), None),
        kind is TritonNf4,
    )
    assert nf4.is_faster_fused(backends, (40, 64, 128), BF16) == is_right == bool(list(kernel_cache.iterdir()))
    if is_right:
        assert nf4.is_faster_fused(backends, (40, 64, 128), BF16)  # the clock has run out, so this was stored
    assert ("is not fused" in capsys.readouterr().err) != is_right


def test_untimed_a_product_is_fused_only_if_it_is_one_block_of_tokens():
    assert [nf4.is_decoded_once((tokens, 64, 64), BF16) for tokens in (40, 256, 257, 1024)] == [
        True,
        True,
        False,
        False,
    ]


class Compiled(Exception):
    pass


def test_a_run_times_its_own_work_once_however_many_steps_it_tries(make_config, monkeypatch, tmp_path):
    calls, batches, steps = Counter(), [], {}

    def attention_seconds(kernel, shape, positions, passes):
        calls[kernel, passes, shape.documents] += 1
        batches.append(positions)
        return SECONDS.get(kernel, 0.5) * (1 if passes == "saved" else -1)

    def product_seconds(ways, product, dtype):
        calls[product] += 1
        return {"unfused": 300.0, "fused": float(product[0])}

    def try_every_remat(builder):
        for remat in ("none", "selective", "full"):
            steps[remat] = builder.changed({"memory.remat": remat, "memory.offload": "none"}).step
        raise Compiled

    monkeypatch.setattr(Layout, "hardware", H100)
    monkeypatch.setattr(language, "fastest_that_fits", try_every_remat)
    monkeypatch.setattr(attention, "load_attention", lambda name, **_: name)
    monkeypatch.setattr(attention, "check_attention", lambda kernel, shape: calls.update([kernel]))
    monkeypatch.setattr(attention, "attention_seconds", attention_seconds)
    monkeypatch.setattr(nf4, "check_nf4", lambda *_, **__: calls.update(["nf4"]))
    monkeypatch.setattr(nf4, "product_seconds", product_seconds)
    train, val = (support.write_jsonl(tmp_path / f"{n}.jsonl", [{"input_ids": [1] * n}] * 32) for n in (64, 16))
    data = {"data__train": train, "data__val": val, "data__seq_len": 128, "data__packing": True}
    with pytest.raises(Compiled):
        jtrain.build(make_config(lora__rank=4, lora__quantize_base=True, kernels__fused="xla", **data))

    tile = 512 // steps["full"].forward.remat.mlp_tiles
    products = [(512, 128, 64), (512, 64, 64), *((n, *size) for n in (512, tile) for size in ((128, 64), (64, 128)))]
    races = [(name, passes, 8) for name in SECONDS for passes in ("saved", "recomputed")]
    races.append((ONE_PASS, "saved", 8))
    assert calls == Counter([*SECONDS, ONE_PASS, "nf4", *races, *set(products)])
    np.testing.assert_array_equal(batches, np.tile(np.arange(64), (len(races), 4, 2)))
    assert [step.kernels["attention"] for step in steps.values()] == ["mosaic", "mosaic", "pallas"]
    assert [step.forward.attention for step in steps.values()] == [ONE_PASS, ONE_PASS, "pallas"]
    for remat, step in steps.items():
        faster = {product for product in products if product[0] < 300 and remat == "full"}
        assert step.frozen["layers.mlp.up_proj.weight"].backend.fused == faster
