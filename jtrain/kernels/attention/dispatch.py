"""Picks the attention backend, and checks and times it on the device at the work that the run will do."""

import functools
import math
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jtrain.kernels import dispatch
from jtrain.kernels.attention import cudnn, flash, reference
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.attention.xla import XlaAttention
from jtrain.kernels.dispatch import least_seconds
from jtrain.kernels.gpus import Hardware, register_with_triton

Passes = Literal["forward", "saved", "recomputed"]
"""The forward pass alone; or with a backward pass, for which gradient checkpointing saves the output, or nothing."""

NAMES = ("mosaic", "pallas", "cudnn", "xla")
"""Of the backends, in the order that `auto` prefers."""
ONE_PASS = "mosaic one-pass"
"""Mosaic with a backward pass of one kernel, which sums dq in fp32 and in any order."""

# For each element of dq, one pass saves two matmuls of `length + 128` FLOPs. It costs 4 bytes to zero the sum, and 2
# more in each of the one or two kernels that read it. At the rates that `plan` expects, it pays from 250 to 370 tokens.
_ONE_PASS_PAYS_FROM = 384
_ONE_PASS_OLDEST_JAX = 0, 11, 1  # in 0.10, a Mosaic kernel cannot be given an array to add to
_CHECKED_TOKENS, _CHECKED_DOCUMENTS = 768, 4


class Attention(Protocol):
    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, /, segments: Segments) -> jax.Array: ...


class AttentionShape(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: jnp.dtype
    documents: int | None = None
    """The most that any sequence will hold, if that is known."""
    shares_prompts: bool = False
    window: int | None = None
    """The sliding window of some layers, if it is shorter than a sequence."""


def load_attention(name: str, hardware: Hardware, documents: int | None = None) -> Attention:
    """A backend's kernel. Told the most `documents` in a sequence, cuDNN takes their offsets instead of a mask."""
    if name == "xla":
        # A GPU wants few, large operations; a CPU wants blocks that stay in its cache.
        return functools.partial(flash.attention, XlaAttention(largest_block=512 if hardware.is_gpu else 64))
    if name == "cudnn":
        return cudnn.masked_attention if documents is None else functools.partial(cudnn.packed_attention, documents)
    # Imported late, so that `auto` falls back if this JAX lacks a lowering. Triton's is deprecated.
    if name in ("mosaic", ONE_PASS):
        from jtrain.kernels.attention.pallas_mosaic import MosaicAttention

        backend = MosaicAttention(interpret=not hardware.is_gpu, one_pass=name == ONE_PASS)
        return functools.partial(flash.attention, backend)
    assert name == "pallas", name
    from jtrain.kernels.attention.pallas_triton import TritonAttention

    register_with_triton(hardware)
    return functools.partial(flash.attention, TritonAttention(interpret=not hardware.is_gpu))


def attention_backends(
    hardware: Hardware, shape: AttentionShape, *, present: bool = True, repeatable: bool = False
) -> dispatch.Backends[Attention]:
    """The backends that suit the shape. Nothing is run on hardware that is not `present`, and cuDNN is left out."""
    is_usual = shape.dtype.itemsize == 2 and shape.head_dim <= 128
    documents = _documents_for_cudnn(hardware, shape)
    cudnn_takes_length = documents is not None or shape.length <= cudnn.LONGEST_MASKED_SEQUENCE
    takes_cudnn = is_usual and cudnn_takes_length and present and not repeatable  # it compiles only on a real GPU
    takes_mosaic = is_usual and not (shape.shares_prompts and shape.window)
    suits = {"mosaic": takes_mosaic, "pallas": True, "cudnn": takes_cudnn, "xla": True}
    names = [name for name in NAMES if suits[name]]
    if takes_mosaic and not repeatable and jax.__version_info__ >= _ONE_PASS_OLDEST_JAX:
        pays = (shape.window or shape.length) >= _ONE_PASS_PAYS_FROM
        names.insert(names.index("mosaic") + (0 if pays else 1), ONE_PASS)
    check = functools.partial(check_attention, shape=shape) if present else None
    load = functools.partial(load_attention, hardware=hardware, documents=documents)
    return dispatch.Backends("attention", hardware, names, load, check)


def contenders(backends: dispatch.Backends[Attention], requested: str, passes: Passes) -> dispatch.Backends[Attention]:
    """Those that `requested` allows. A step that saves nothing is short of memory, so it gets no dq in fp32."""
    names = [name for name in backends.names if requested in ("auto", dispatch.backend_of(name))]
    return backends.among([name for name in names if name != ONE_PASS or passes == "saved"])


def fastest_attention(
    backends: dispatch.Backends[Attention], shape: AttentionShape, positions: np.ndarray, passes: Passes
) -> str:
    """The fastest backend on a real micro-batch. Runs whose documents have similar lengths share the timings."""
    documents = _documents_for_cudnn(backends.hardware, shape)
    octaves = round(math.log2(positions.mean() + 1)), documents and documents.bit_length()
    seconds_of = functools.partial(attention_seconds, shape=shape, positions=positions, passes=passes)
    return backends.fastest(seconds_of, shape._replace(documents=None), passes, octaves)


def attention_seconds(attention: Attention, shape: AttentionShape, positions: np.ndarray, passes: Passes) -> float:
    run = jax.jit(
        functools.partial(run_passes, attention, passes, shares_prompts=shape.shares_prompts, window=shape.window)
    )
    inputs = [
        jax.random.normal(jax.random.key(seed), (shape.batch, shape.length, heads, shape.head_dim), shape.dtype)
        for seed, heads in enumerate((shape.heads, shape.heads, shape.kv_heads, shape.kv_heads))
    ]
    return least_seconds(functools.partial(run, jnp.asarray(positions), *inputs))


def run_passes(
    attention: Attention,
    passes: Passes,
    positions: jax.Array,
    d_out: jax.Array,
    *qkv: jax.Array,
    shares_prompts: bool = False,
    window: int | None = None,
) -> tuple[jax.Array, ...]:
    """What a step asks of one layer's attention. cuDNN's output has no checkpoint name, so it is recomputed."""
    segments = Segments.from_positions(positions, shares_prompts, window)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return attention(q, k, v, segments)

    with dispatch.matmul_precision(d_out.dtype):
        if passes == "forward":
            return (attend(*qkv),)
        saved = [flash.SAVED_NAME] if passes == "saved" else []
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        out, pull_back = jax.vjp(jax.checkpoint(attend, policy=policy), *qkv)
        return out, *pull_back(d_out)


def check_attention(attention: Attention, shape: AttentionShape) -> None:
    """Compares values and gradients on the end of the last sequence.

    A document begins there, so the reference needs only those tokens, and stays small at any length.
    Padding has no target, so what comes out for it need only be finite.
    """
    checked = min(shape.length, _CHECKED_TOKENS)
    # A short document, one that spans several blocks, another short one, and padding.
    lengths = [shape.length - checked, checked // 7, checked * 2 // 3, checked // 9]
    positions = np.zeros((shape.batch, shape.length), np.int32)
    positions[:, : sum(lengths)] = np.concatenate([np.arange(length) for length in lengths])
    if shape.shares_prompts:  # the long one becomes a prompt and three replies
        first, part = sum(lengths[:2]), max(lengths[2] // 4, 1)
        positions[:, first + part : first + lengths[2]] = part + np.arange(lengths[2] - part) % part
    window = shape.window and min(shape.window, checked // 3 + 1)  # short enough to hide some keys
    is_text = (np.arange(shape.length) < sum(lengths))[-checked:, None, None].astype(shape.dtype)

    def differentiate(function: Attention, positions: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
        *qkv, d_out = inputs
        segments = Segments.from_positions(positions, shape.shares_prompts, window)
        out, pull_back = jax.vjp(lambda q, k, v: function(q, k, v, segments), *qkv)
        return [out[-1, -checked:] * is_text, *(x[-1, -checked:] for x in pull_back(d_out))]

    @jax.jit
    def run_both(positions: jax.Array, ends: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        before = ((shape.batch - 1, 0), (shape.length - checked, 0), (0, 0), (0, 0))
        with dispatch.matmul_precision(shape.dtype):
            actual = differentiate(attention, positions, *(jnp.pad(x, before, constant_values=1) for x in ends))
        exact = (x.astype(jnp.float32) for x in ends)
        return actual, differentiate(reference.attention, positions[-1:, -checked:], *exact)

    random = np.random.default_rng(0)
    ends = [
        random.standard_normal((1, checked, heads, shape.head_dim), np.float32).astype(shape.dtype)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    ]
    ends[-1] *= is_text
    pairs = zip(*run_both(positions, ends), strict=True)
    names = ("output", "query gradient", "key gradient", "value gradient")
    dispatch.require_close(dict(zip(names, pairs, strict=True)), shape.dtype)


def _documents_for_cudnn(hardware: Hardware, shape: AttentionShape) -> int | None:
    """The most documents whose offsets cuDNN gets; None if it must be given a mask."""
    if shape.documents is None or shape.shares_prompts or shape.window:
        return None
    documents = max(shape.documents, _CHECKED_DOCUMENTS)
    query_size = shape.batch * shape.length * shape.heads * shape.head_dim
    return documents if cudnn.takes_offsets(hardware, query_size, documents) else None
