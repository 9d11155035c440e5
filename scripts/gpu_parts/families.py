"""The parts of `gpu_check.py` for sliding windows, Qwen3.5's layers and experts."""

import functools
import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import jtrain
from gpu_parts.kernels import random_array, start
from gpu_parts.part import GIB, Results, Setup, Skipped, require
from jtrain.files import write_json
from jtrain.kernels import dispatch
from jtrain.kernels.attention.dispatch import AttentionShape, attention_backends, attention_seconds
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.delta_rule import chunked, reference
from jtrain.kernels.dispatch import least_seconds, obstacle
from jtrain.kernels.experts.dispatch import ExpertsShape, experts_backends
from jtrain.kernels.experts.groups import Groups
from jtrain.kernels.experts.matmul import grouped_matmul
from jtrain.kernels.nf4.format import quantise

_STEPS = 30
_PROMPT = "abc"
# Qwen3.5-35B-A3B's layers, but only two of them, and with a quarter of the experts.
_HYBRID = {"model_type": "qwen3_5_moe_text", "vocab_size": 512, "num_hidden_layers": 2, "full_attention_interval": 2}
_HYBRID |= {"num_experts": 64}
_TINY = _HYBRID | {"hidden_size": 32, "num_attention_heads": 2, "head_dim": 16, "num_experts": 4}
_TINY |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
_TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def wide_attention(setup: Setup) -> Results:
    """Qwen3.5-9B's heads, and Mistral's with its window, forward and backward on each backend that suits them."""
    hardware, dtype = start()
    shapes = {
        "heads of 256": AttentionShape(2, 4096, 16, 4, 256, dtype),
        "a window of 4,096 in 16,384": AttentionShape(1, 16384, 32, 8, 128, dtype, window=4096),
        "a window over shared prompts": AttentionShape(1, 4096, 32, 8, 128, dtype, shares_prompts=True, window=1024),
    }
    for name, shape in ({"tiny": AttentionShape(1, 32, 2, 1, 16, dtype, window=8)} if setup.small else shapes).items():
        backends = attention_backends(hardware, shape)
        whole = np.tile(np.arange(shape.length, dtype=np.int32), (shape.batch, 1))
        for backend in backends.candidates:
            yield f"{name}, {backend}, ms", 1e3 * attention_seconds(backends.verified(backend), shape, whole, "saved")


def delta_rule(setup: Setup) -> Results:
    """At Qwen3.5-9B's sizes. It is checked against the reference on the first tokens, which hold two documents."""
    _, dtype = start()
    dtype = jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype
    length, checked, heads, size = (80, 80, 2, 8) if setup.small else (8192, 256, 32, 128)
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, length, heads, size), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    log_decay, beta = random.random((2, 1, length, heads), np.float32)
    inputs = reference.Inputs(*(jnp.asarray(x, dtype) for x in (q, k, v)), jnp.asarray(-0.1 * log_decay), beta)
    positions = np.concatenate([np.arange(70), np.arange(length - 70)], dtype=np.int32)[None]

    @functools.partial(jax.jit, static_argnums=0)
    def differentiate(is_chunked: bool, inputs: reference.Inputs, positions: jax.Array) -> tuple[jax.Array, ...]:
        segments = Segments.from_positions(positions)
        rule, places = (chunked.delta_rule, segments) if is_chunked else (reference.delta_rule, positions)
        with dispatch.matmul_precision(dtype):
            out, pull_back = jax.vjp(lambda inputs: rule(inputs, places), inputs)
            return out, *pull_back(inputs.v.astype(out.dtype))[0]

    first = jax.tree.map(lambda x: x[:, :checked], (inputs, positions))
    pairs = zip(differentiate(True, *first), differentiate(False, *first), strict=True)
    dispatch.require_close(dict(zip(("output", *(f"{x} gradient" for x in inputs._fields)), pairs, strict=True)), dtype)
    yield (
        f"{length} tokens, forward and backward, ms",
        1e3 * least_seconds(lambda: differentiate(True, inputs, positions)),
    )


def experts(setup: Setup, name: str) -> Results:
    """Qwen3-30B-A3B's `gate_up_proj`, forward and backward. The FLOPs are those of the picks, without padding."""
    hardware, dtype = start()
    reason = obstacle(name, hardware)
    if reason and not setup.small:  # there it is interpreted
        raise Skipped(reason)
    count, per_token, matrix = (4, 2, (32, 64)) if setup.small else (128, 8, (1536, 2048))
    dense = random_array((count, *matrix), dtype)
    for tokens in [8] if setup.small else [64, 2048, 16384]:
        picks = np.random.default_rng(0).random((tokens, count)).argsort()[:, :per_token].astype(np.int32)
        groups = jax.jit(Groups.of, static_argnums=1)(picks, count)
        shape = ExpertsShape((matrix,), (groups.tile_rows,), dtype, is_quantised=True)
        backend = experts_backends(hardware, shape).verified(name)

        @jax.jit
        def run(x: jax.Array, weight: jax.Array, groups: Groups, backend: object = backend) -> tuple:
            matmul = functools.partial(grouped_matmul, backend, groups=groups)
            is_trained = isinstance(weight, jax.Array)
            out, pull_back = jax.vjp(matmul, x, weight) if is_trained else jax.vjp(lambda x: matmul(x, weight), x)
            return pull_back(out)

        x = random_array((len(groups.picks_r), matrix[1]), dtype)
        for way, weight, products in (("trained", dense, 3), ("NF4", quantise(dense, double=True), 2)):
            seconds = least_seconds(functools.partial(run, x, weight, groups))
            yield f"{tokens} tokens, {way}, TFLOP/s", 2 * products * picks.size * dense[0].size / seconds / 1e12


def family(setup: Setup) -> Results:
    """A new hybrid with experts learns a repeating text, and the sampler goes on with it."""
    write_json(setup.folder / "config.json", _TINY if setup.small else _HYBRID)
    config, (length, lr) = jtrain.default_config(), (32, 3e-2) if setup.small else (2048, 3e-4)
    config.model.update(init="random", config=str(setup.folder / "config.json"))
    config.data.update(tokenizer="jtrain:bytes", batch_size=2, seq_len=length)
    # One more step than is taken, so that no model is exported.
    config.training.update(output_dir=str(setup.folder / "run"), max_steps=_STEPS + 1, lr_scheduler="constant")
    config.optimizer.lr = lr
    with jtrain.build(config, train=[{"text": "abcdefg" * (4 + n)} for n in range(200)]) as trainer:
        reports = list(itertools.islice(trainer.steps(), _STEPS))
        (answer,) = trainer.generate([_PROMPT], max_new_tokens=8)
    yield "loss, first and last", f"{reports[0].loss:.3f}, {reports[-1].loss:.3f}"
    yield "tokens/s, median", statistics.median(report.tok_s for report in reports[1:])
    require(answer == "defgabcd", f"The model goes on from {_PROMPT!r} with {answer!r}.")
    memory = jax.local_devices()[0].memory_stats()
    if memory:
        yield "peak device memory, GiB", memory["peak_bytes_in_use"] / GIB
