import collections
import functools
import inspect
import re
import threading

import absent
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as interpreter
from jax.sharding import PartitionSpec
from kernels.test_attention import inputs, positions_of

from jtrain.kernels.attention import flash, mosaic_keys, mosaic_pipeline, reference
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.attention.pallas_mosaic import MosaicAttention

KERNELS = ("attention_forward", "attention_dq", "attention_dkv")
TOLERANCES = {"bfloat16": 0.04, "float16": 0.005}
INTERPRETED = functools.partial(flash.attention, MosaicAttention(interpret=True))
COMPILED = functools.partial(flash.attention, MosaicAttention(interpret=False))
IN_ONE_PASS = functools.partial(flash.attention, MosaicAttention(interpret=True, one_pass=True))


class AsynchronousWgmma:
    """JAX's interpreter finishes a `wgmma` at once and hides its reads from the race detector.

    Here it reads its operands both when it starts and when it is waited for, and its result is off limits until then.
    """

    def __init__(self, monkeypatch):
        self.running = collections.defaultdict(collections.deque)
        for name, hook in {"wgmma": self.start, "wgmma_accumulator_deref": self.load, "_get": self.end_scope}.items():
            monkeypatch.setattr(interpreter, name, self.preceded_by(hook, getattr(interpreter, name)))

    @staticmethod
    def preceded_by(hook, callback):
        @interpreter.fail_on_exception  # wakes the warpgroups that wait at barriers
        @functools.wraps(callback)
        def hooked(*arguments, **named):
            hook(**inspect.signature(callback).bind(*arguments, **named).arguments)
            return callback(*arguments, **named)

        return hooked

    def start(self, thread, acc_allocation_key_as_array, a_is_value, **named):
        operands = []
        for side in "b" if a_is_value else "ab":
            key = interpreter.HostAllocationKey.from_array(named[f"{side}_allocation_key_as_array"])
            transforms = jax.tree.map(int, named[f"{side}_transforms"])
            operands.append((key, interpreter._get_shared_memory().access(key, transforms)))
        self.read(thread, operands)
        self.running[thread].append((acc_allocation_key_as_array.tolist(), operands))

    def load(self, thread, acc_allocation_key_as_array, wait_n, **_):
        self.wait(thread, wait_n)
        assert not self.is_running(thread, acc_allocation_key_as_array), "an unfinished wgmma's result was read"

    def end_scope(self, thread, allocation_key_as_array, **_):
        """Only the end of `run_state` reads an accumulator as a plain buffer. Compiled, it waits for every `wgmma`."""
        if self.is_running(thread, allocation_key_as_array):
            self.wait(thread, 0)

    def is_running(self, thread, key):
        return any(accumulator == key.tolist() for accumulator, _ in self.running[thread])

    def wait(self, thread, at_most):
        while len(self.running[thread]) > at_most:
            self.read(thread, self.running[thread].popleft()[1])

    def read(self, thread, operands):
        memory = interpreter._get_shared_memory()
        with memory.lock:
            memory.clocks[thread].inc(memory.thread_to_vc_position(thread))
        for key, access in operands:
            interpreter.get_races().check_read(thread, memory.get_clock(thread).async_smem_clock, key, access)


class AddingCopy(interpreter.AsyncCopySmemToGmemTask):
    """JAX's interpreter has no copy that adds. Such copies are atomic, so only their source can be in a race."""

    lock = threading.Lock()

    def __call__(self, tma_thread_id):
        memory, place = interpreter._get_shared_memory(), (self.dst_allocation_key, self.dst_access)
        self.pre_read(tma_thread_id, memory)
        addend = memory.get_buffer_content(self.src_allocation_key, self.src_access, self.thread)[0]
        with self.lock:
            memory.store_buffer_content(*place, memory.get_buffer_content(*place, self.thread)[0] + addend, self.thread)
        self.write_clock = self.read_clock
        self.post_write(tma_thread_id, memory)


@pytest.fixture
def adding_copies(monkeypatch):
    copy, plain_task, kind = interpreter.copy_smem_to_gmem, interpreter.AsyncCopySmemToGmemTask, threading.local()

    def copy_or_add(reduction_op, **named):
        kind.task = {None: plain_task, "add": AddingCopy}[reduction_op]
        return copy(reduction_op=None, **named)

    monkeypatch.setattr(interpreter, "copy_smem_to_gmem", copy_or_add)
    monkeypatch.setattr(interpreter, "AsyncCopySmemToGmemTask", lambda **named: kind.task(**named))


@pytest.fixture
def race_detector(monkeypatch):
    """A race raises from the kernel that has it."""
    AsynchronousWgmma(monkeypatch)
    yield
    interpreter.reset_gpu_interpret_mode_state()


def differentiate(attention, positions, *arrays, shares_prompts=False):
    @jax.jit
    def run(positions, q, k, v, d_out):
        segments = Segments.from_positions(positions, shares_prompts)
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, segments), q, k, v)
        return out, *pull_back(d_out)

    return [np.asarray(x, np.float32) for x in run(positions, *arrays)]


def expected_from(positions, arrays, **options):
    return differentiate(reference.attention, positions, *(x.astype(np.float32) for x in arrays), **options)


@pytest.mark.parametrize(
    ("sequences", "heads", "kv_heads", "head_dim", "dtype", "enough_programs"),
    [
        pytest.param([[70, 150, 1, 1, 9]], 7, 1, 64, "bfloat16", 1, id="seven heads in one program"),
        pytest.param([[3, 330, 30], [129, 62, 65, 107]], 1, 1, 128, "float16", 1, id="two sequences"),
        pytest.param([[1, 440]], 1, 1, 40, "float16", 1, id="more blocks than stages"),
        pytest.param([[63, 2, 35]], 8, 2, 72, "bfloat16", 4, id="two groups of two shares"),
    ],
)
def test_values_and_gradients_match_the_reference_without_a_race(
    sequences, heads, kv_heads, head_dim, dtype, enough_programs, race_detector, monkeypatch
):
    monkeypatch.setattr(flash, "_ENOUGH_PROGRAMS", enough_programs)
    positions = positions_of(*sequences)
    arrays = inputs(positions, heads, kv_heads, head_dim, dtype)
    actual = differentiate(INTERPRETED, positions, *arrays)
    assert not interpreter.get_races().races_found
    for ours, theirs in zip(actual, expected_from(positions, arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def test_blocks_of_other_documents_are_never_read(race_detector):
    """A block that was read and masked would spread its NaN."""
    positions, middle = positions_of([128, 128, 128]), slice(128, 256)
    arrays = inputs(positions, 1, 1, 64, "float16")
    expected = expected_from(positions, arrays)
    for array in arrays:
        array[:, : middle.start] = array[:, middle.stop :] = np.nan
    for ours, theirs in zip(differentiate(INTERPRETED, positions, *arrays), expected, strict=True):
        np.testing.assert_allclose(ours[:, middle], theirs[:, middle], atol=TOLERANCES["float16"])


@pytest.mark.parametrize(
    ("documents", "head_dim"), [([5, (140, 250, 100), (3, 7, 7)], 64), ([(70, 100, 90, 3, 38), (0, 9, 9), 1], 128)]
)
def test_shared_prompts_match_the_reference_without_a_race(documents, head_dim, race_detector):
    positions = positions_of(documents)
    arrays = inputs(positions, 1, 1, head_dim, "float16")
    actual = differentiate(INTERPRETED, positions, *arrays, shares_prompts=True)
    assert not interpreter.get_races().races_found
    for ours, theirs in zip(actual, expected_from(positions, arrays, shares_prompts=True), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=TOLERANCES["float16"], rtol=TOLERANCES["float16"])


def test_blocks_of_other_replies_are_never_read(race_detector):
    positions = positions_of([(128, 128, 128)])
    arrays = inputs(positions, 1, 1, 64, "float16")
    expected = expected_from(positions, arrays, shares_prompts=True)
    for array in arrays:
        array[:, 128:256] = np.nan
    for ours, theirs in zip(differentiate(INTERPRETED, positions, *arrays, shares_prompts=True), expected, strict=True):
        np.testing.assert_allclose(ours[:, 256:], theirs[:, 256:], atol=TOLERANCES["float16"])


@pytest.mark.parametrize(
    ("sequences", "heads", "kv_heads", "head_dim", "shares_prompts"),
    [([[70, 150, 1, 9]], 2, 1, 64, False), ([[5, (30, 40, 20), 1]], 2, 2, 128, True)],
)
def test_one_pass_matches_the_reference_without_a_race(
    sequences, heads, kv_heads, head_dim, shares_prompts, race_detector, adding_copies, monkeypatch
):
    monkeypatch.setattr(flash, "_ENOUGH_PROGRAMS", 1)
    monkeypatch.setattr(mosaic_keys, "_SECTION_PROGRAMS", 1)
    positions = positions_of(*sequences)
    arrays = inputs(positions, heads, kv_heads, head_dim, "float16")
    actual = differentiate(IN_ONE_PASS, positions, *arrays, shares_prompts=shares_prompts)
    assert not interpreter.get_races().races_found
    for ours, theirs in zip(actual, expected_from(positions, arrays, shares_prompts=shares_prompts), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=TOLERANCES["float16"], rtol=TOLERANCES["float16"])


def test_a_stage_released_before_its_wgmma_would_be_noticed(race_detector, monkeypatch):
    acquire, release = mosaic_pipeline.Ring.acquire, mosaic_pipeline.Ring.release
    monkeypatch.setattr(
        mosaic_pipeline.Ring, "acquire", lambda ring, step: (acquire(ring, step), release(ring, step))[0]
    )
    monkeypatch.setattr(mosaic_pipeline.Ring, "release", lambda ring, step: None)
    positions = positions_of([384])
    q, k, v, _ = inputs(positions, 1, 1, 128, "float16")
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        jax.jit(INTERPRETED)(q, k, v, Segments.from_positions(positions)).block_until_ready()


@pytest.mark.parametrize(("head_dim", "dtype", "cause"), [(64, "float32", "float32"), (129, "bfloat16", "129")])
def test_what_the_kernels_cannot_take_is_refused(head_dim, dtype, cause):
    positions = positions_of([8])
    with pytest.raises(ValueError, match=cause):
        differentiate(COMPILED, positions, *inputs(positions, 1, 1, head_dim, dtype))


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "head_dim", "dtype"),
    [pytest.param(1000, 14, 2, 64, "float16", id="0.5B"), pytest.param(131072, 28, 4, 128, "bfloat16", id="7B")],
)
@pytest.mark.parametrize("shares_prompts", [False, True])
def test_scanned_and_recomputed_layers_compile_without_spills(
    length, heads, kv_heads, head_dim, dtype, shares_prompts, tmp_path, monkeypatch
):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    @functools.partial(jax.shard_map, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
    @jax.grad
    def gradients(qkv, positions):
        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(flash.SAVED_NAME))
        def layer(q, _):
            return COMPILED(q, *qkv[1:], Segments.from_positions(positions, shares_prompts)), None

        return jax.lax.scan(layer, qkv[0], length=2)[0].astype(jnp.float32).sum()

    qkv = [jax.ShapeDtypeStruct((1, length, count, head_dim), dtype) for count in (heads, kv_heads, kv_heads)]
    text = absent.compile_function("h100", gradients, [qkv, jax.ShapeDtypeStruct((1, length), "int32")]).as_text()
    for name in KERNELS:
        assert name in text
        check_ptxas_report(tmp_path, name)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_one_pass_compiles_without_spills_and_zeroes_each_layers_sum_anew(head_dim, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def two_layers(positions, d_out, k, lse):
        backend, segments = MosaicAttention(interpret=False, one_pass=True), Segments.from_positions(positions, True)
        for _ in range(2):
            d_out, k, _ = backend.backward(d_out, k, k, segments, 0.125, lse, d_out, d_out.sum(3, jnp.float32).mT)
        return d_out

    shapes = [jax.ShapeDtypeStruct((3, 1024, heads, head_dim), "bfloat16") for heads in (14, 2)]
    shapes = [jax.ShapeDtypeStruct((3, 1024), "int32"), *shapes, jax.ShapeDtypeStruct((3, 14, 1024), "float32")]
    text = absent.compile_function("h100", two_layers, shapes).as_text()
    check_ptxas_report(tmp_path, "attention_backward")
    assert not re.search(rf"f32\[3,1024,14,{head_dim}\]\S* copy\(", text)


def check_ptxas_report(folder, kernel):
    (report,) = {path.read_text().split("Compile time")[0] for path in folder.glob(f"{kernel}_*.ptxas")}
    assert " 0 bytes spill stores, 0 bytes spill loads" in report
    # With any fewer, the consumers would wait forever for the registers that they ask for.
    assert "Used 168 registers" in report
    assert "Performance Loss" not in report  # as when ptxas serialises the wgmmas, or ignores that request
