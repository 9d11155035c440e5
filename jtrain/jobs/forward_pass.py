"""From a config to how a model is run, in training, as a reference or in the sampler: its types and kernels."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.jobs.kernel_choice import KernelChooser, step_products
from jtrain.kernels.attention.dispatch import Attention, AttentionShape
from jtrain.kernels.decode.dispatch import Heads
from jtrain.kernels.fused import GATE_UP, QKV, Fusions
from jtrain.kernels.fused.cross_entropy import CpuCrossEntropy
from jtrain.kernels.fused.dispatch import SWIGLU_MULTIPLE, FusedShape
from jtrain.kernels.gpus import Hardware
from jtrain.kernels.nf4.dispatch import Product
from jtrain.kernels.nf4.format import quantise
from jtrain.memory.policy import head_chunk
from jtrain.models.decoder import ForwardPass
from jtrain.models.remat import NO_GRADIENT, Remat
from jtrain.models.spec import ModelSpec, spec_of
from jtrain.parallel.layout import Layout
from jtrain.parameters import Kind, Parameters, Weights
from jtrain.sampling.programs import MLP_TOKENS, Programs
from jtrain.sampling.sampler import Sampler
from jtrain.train.job import compiler_options
from jtrain.train.reference import Reference


def compute_dtype(settings: Settings, hardware: Hardware) -> jnp.dtype:
    requested = settings.training.mixed_precision
    if requested == "bf16" and hardware.is_gpu and not hardware.has_bf16:
        raise UserError(f"A {hardware.kind} has no bf16 arithmetic. Set training.mixed_precision=auto.")
    if requested == "fp8" and hardware.is_gpu and not hardware.has_fp8:
        raise UserError(
            f"FP8 needs compute capability 8.9, which a {hardware.kind} lacks. Set training.mixed_precision=auto."
        )
    if requested == "auto" and hardware.has_bf16:
        requested = "bf16"
    elif requested == "auto":
        requested = "fp16" if hardware.is_gpu else "fp32"
    return jnp.dtype({"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16, "fp8": jnp.bfloat16}[requested])


def frozen_shapes(
    settings: Settings,
    parameters: Parameters,
    layout: Layout,
    stored_dtype: np.dtype,
    chooser: KernelChooser,
    products: Sequence[Product] = (),
) -> tuple[Weights, dict[str, str]]:
    """How weights that do not train are held, and the kernels that this needs. NF4 is timed on the `products`."""
    dtype = compute_dtype(settings, layout.hardware)
    # A matrix needs no more bits than its file has. But a CPU would convert it anew in every call, which is slow.
    saves_memory = layout.hardware.is_gpu or settings.lora.quantize_base
    matrix_dtype = stored_dtype if dtype == jnp.float32 and saves_memory else dtype
    shapes = {
        name: jax.ShapeDtypeStruct(x.shape, matrix_dtype if x.allows_16_bits else x.dtype)
        for name, x in parameters.items()
    }
    if not settings.lora.quantize_base:
        return layout.placed(shapes), {}
    matrices = {name: x for name, x in parameters.items() if x.is_projection}
    sizes = {x.shape[1:] for x in matrices.values() if x.kind == Kind.MATRIX} | {product[1:] for product in products}
    kernel, backend = chooser.nf4(settings, layout, tuple(sorted(sizes)), dtype, products)
    quantise_layers = jax.vmap(functools.partial(quantise, double=settings.lora.double_quantize))
    for name, matrix in matrices.items():
        quantised = jax.eval_shape(quantise_layers, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype))
        shapes[name] = dataclasses.replace(quantised, backend=backend if matrix.kind == Kind.MATRIX else None)
    return layout.placed(shapes), {"nf4": kernel}


class MicroBatch(NamedTuple):
    sequences: int
    """On all devices."""
    seq_len: int
    shares_prompts: bool = False


def make_forward(
    settings: Settings, spec: ModelSpec, layout: Layout, shape: MicroBatch, remat: Remat, chooser: KernelChooser
) -> tuple[ForwardPass, dict[str, str]]:
    """The forward pass of training for micro-batches of `shape`, and its kernels."""
    arch, training, dtype = spec.arch, settings.training, compute_dtype(settings, layout.hardware)
    heads = AttentionShape(
        layout.share_of(shape.sequences), shape.seq_len, arch.heads, arch.kv_heads, arch.head_dim, dtype
    )
    heads = heads._replace(shares_prompts=shape.shares_prompts, window=arch.window_within(shape.seq_len))
    (name, attention), trains = chooser.attention(settings, layout, heads, remat), remat != NO_GRADIENT
    if name == "mosaic" and not layout.hardware.is_gpu:
        if remat.policy != "none" or remat.offload_inputs:
            raise UserError("Mosaic's interpreter cannot recompute. Set memory.remat=none and memory.offload=none.")
        remat = dataclasses.replace(remat, keeps_all=True)
    in_fp8, chunk = training.mixed_precision == "fp8", head_chunk(spec, layout.hardware, remat)
    dropout_seed = training.seed if spec.lora and spec.lora.dropout else None
    tokens = heads.batch * heads.length
    kernels, experts = chooser.experts(settings, layout, spec, [math.ceil(tokens / remat.mlp_tiles)], dtype)
    forward = ForwardPass(attention, dtype, chunk, remat, in_fp8, dropout_seed, experts)
    kernels = {"attention": name} | kernels
    if not trains:
        return forward, kernels
    fused = chooser.fused(settings, layout, _fusable_shapes(settings, spec, forward, tokens))
    # Without the kernel, XLA would take one more pass over the MLP's activations to join their gradients.
    joined = (QKV, GATE_UP) if "swiglu" in fused else (QKV,)
    own = {operation: kernel for operation, (_, kernel) in fused.items()}
    if not layout.hardware.is_gpu and dtype == jnp.float32:
        own["cross_entropy"] = CpuCrossEntropy()
    fusions = Fusions(joined if layout.hardware.is_gpu else (), fp32_gradients=remat.unroll, **own)
    kernels |= {operation: backend for operation, (backend, _) in fused.items()}
    return dataclasses.replace(forward, fusions=fusions), kernels


def _fusable_shapes(settings: Settings, spec: ModelSpec, forward: ForwardPass, tokens: int) -> list[FusedShape]:
    dtype, remat, chunk = forward.dtype, forward.remat, forward.head_chunk
    if dtype != jnp.bfloat16:
        if settings.kernels.fused == "pallas":
            raise UserError(
                f"kernels.fused=pallas needs bf16, and this run is in {dtype.name}. Use kernels.fused=auto."
            )
        return []
    arch, tile = spec.arch, math.ceil(tokens / remat.mlp_tiles)
    hidden, inner = arch.hidden_size, arch.intermediate_size
    shapes = []
    if settings.objective.name not in ("distill", "grpo"):  # these need the logits for more than the cross-entropy
        shapes.append(FusedShape("cross_entropy", min(chunk, tokens), hidden, arch.vocab_size))
    if remat.policy != "full":  # there it saves nothing, and needs more memory
        shapes.append(FusedShape("norm", tokens, hidden))
    is_adapted = any(x.adapts and ".mlp." in x.adapts for x in spec.adapters.values())
    is_plain = not (is_adapted or arch.experts or arch.mlp_bias or settings.lora.quantize_base)
    takes_tiles = hidden % SWIGLU_MULTIPLE == inner % SWIGLU_MULTIPLE == 0
    # A layer loop copies gate and up together in every pass, which with few tokens costs more than the kernel saves.
    repays_joining = remat.unroll or tokens >= hidden * (2 if remat.policy == "full" else 1)
    if is_plain and takes_tiles and repays_joining and not forward.in_fp8:
        shapes.append(FusedShape("swiglu", tile, hidden, inner))
    return shapes


class OtherModel(NamedTuple):
    """A teacher, or a reference that is not the run's own start."""

    settings: Settings
    spec: ModelSpec
    base_dtype: np.dtype


def make_reference(
    own: OtherModel,
    other: OtherModel | None,
    layout: Layout,
    forward: ForwardPass,
    shape: MicroBatch,
    chooser: KernelChooser,
) -> Reference:
    """For the run whose model is `own`, and which runs `forward` on micro-batches of `shape`."""
    remat = forward.for_validation().remat
    settings, spec, base_dtype = other or own
    if other is None:
        forward = dataclasses.replace(forward, remat=remat, dropout_seed=None)
        if spec.lora:  # new adapters change nothing, so without them the base is the model at step 0
            spec = spec if settings.lora.adapter else spec_of(spec.arch, None)
            return Reference(spec, layout, forward, layout.placed(spec.adapters))
    else:
        layout = layout.sharded(own.settings.sharding, spec.parameters)
        theirs = make_forward(settings, spec, layout, shape, NO_GRADIENT, chooser)[0]
        forward = ForwardPass(theirs.attention, forward.dtype, forward.head_chunk, remat, experts=theirs.experts)
    products = step_products(spec.base, layout.share_of(shape.sequences) * shape.seq_len, forward)
    shapes = frozen_shapes(settings, spec.base, layout, base_dtype, chooser, products)[0]
    return Reference(spec, layout, forward, shapes | layout.placed(spec.adapters))


def make_sampler(settings: Settings, spec: ModelSpec, layout: Layout, known_tokens: int) -> Sampler:
    arch, dtype, chooser = spec.arch, compute_dtype(settings, layout.hardware), KernelChooser()
    heads = Heads(arch.heads, arch.kv_heads, arch.head_dim, dtype)

    def attention_for(length: int) -> Attention:
        shape = AttentionShape(1, length, *heads, window=arch.window_within(length))
        return chooser.attention(settings, layout, shape, NO_GRADIENT)[1]

    decode, options = chooser.decode(settings, layout, heads), compiler_options(settings, layout)
    _, experts = chooser.experts(settings, layout, spec, [1, MLP_TOKENS], dtype)
    return Sampler(Programs(spec, layout, dtype, known_tokens, decode, experts, options), attention_for)
