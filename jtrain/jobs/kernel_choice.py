"""Choosing a run's kernels: by the config, by their checks, and by timing them on the run's own work."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jtrain.config.schema import Settings
from jtrain.data.batches import BatchSource
from jtrain.data.packing import Sequences
from jtrain.errors import UserError
from jtrain.kernels.attention.dispatch import (
    Attention,
    AttentionShape,
    Passes,
    attention_backends,
    contenders,
    fastest_attention,
)
from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.kernels.decode.dispatch import DecodeAttention, Heads, decode_backends
from jtrain.kernels.dispatch import Backends, backend_of
from jtrain.kernels.experts import matmul as grouped
from jtrain.kernels.experts.dispatch import ExpertsShape, experts_backends
from jtrain.kernels.experts.groups import tiling
from jtrain.kernels.fused.dispatch import FusedShape, beats_xla, fused_backends
from jtrain.kernels.nf4.dispatch import Product, fusing, is_decoded_once, is_faster_fused, nf4_backends
from jtrain.kernels.nf4.format import Backend
from jtrain.models.decoder import ForwardPass
from jtrain.models.layers import joined_names
from jtrain.models.remat import SAVED_ACTIVATIONS, Remat
from jtrain.models.spec import ModelSpec
from jtrain.parallel import processes
from jtrain.parallel.layout import Layout
from jtrain.parameters import Kind, Parameters


class KernelChooser:
    """Serves one start, which may compile several steps before one fits. It checks and times nothing twice.

    Attention is timed on the first micro-batch of `batches`. The kernels are only ever given `all_sequences`.
    """

    def __init__(self, batches: BatchSource | None = None, all_sequences: Sequence[Sequences] = ()) -> None:
        self._batches = batches
        self._documents = max((sequences.documents for sequences in all_sequences), default=None)
        self._attention_backends = functools.cache(attention_backends)
        self._nf4_backends = functools.cache(nf4_backends)
        self._experts_backends = functools.cache(experts_backends)
        self._fused_backends = functools.cache(fused_backends)
        self._beats_xla: dict[FusedShape, bool] = {}
        self._fastest_attention: dict[tuple[AttentionShape, Passes], str] = {}
        self._is_faster_fused: dict[Product, bool] = {}

    def attention(
        self, settings: Settings, layout: Layout, shape: AttentionShape, remat: Remat
    ) -> tuple[str, Attention]:
        requested, repeatable = settings.kernels.attention, settings.training.deterministic
        if repeatable and requested == "cudnn":
            raise UserError(
                "cuDNN sums gradients in any order. Under training.deterministic, use kernels.attention=auto."
            )
        shape, batches = shape._replace(documents=self._documents), self._batches
        backends = self._attention_backends(layout.hardware, shape, present=layout.present, repeatable=repeatable)
        passes = _passes(remat)
        rivals = contenders(backends, requested, passes)
        if len(rivals.candidates) <= 2:
            return rivals.choose(requested)
        if requested != "auto":
            rivals.choose(requested)  # a named backend must pass its check, but its variant need not
        if batches is not None and _is_timed(settings, layout) and (shape, passes) not in self._fastest_attention:
            self._fastest_attention[shape, passes] = processes.on_primary(
                lambda: fastest_attention(rivals, shape, batches.at(0).batch.positions[0, : shape.batch], passes)
            )
        name, attention = rivals.choose("auto", self._fastest_attention.get((shape, passes)))
        return backend_of(name), attention

    def decode(self, settings: Settings, layout: Layout, heads: Heads) -> DecodeAttention:
        """It follows `kernels.attention` where that names a backend which decoding has too."""
        backends, named = decode_backends(layout.hardware, heads, present=layout.present), settings.kernels.attention
        return backends.choose(named if named in backends.names else "auto")[1]

    def experts(
        self, settings: Settings, layout: Layout, spec: ModelSpec, token_counts: Sequence[int], dtype: jnp.dtype
    ) -> tuple[dict[str, str], grouped.Backend | None]:
        """The grouped matmul for these numbers of tokens at a time, and its entry among the step's kernels."""
        sizes = spec.arch.experts
        if sizes is None:
            return {}, None
        rows = sorted({tiling(tokens, sizes.per_token, sizes.count)[1] for tokens in token_counts})
        shape = ExpertsShape(spec.expert_matrices, tuple(rows), dtype, settings.lora.quantize_base)
        backends = self._experts_backends(layout.hardware, shape, present=layout.present)
        name, backend = backends.choose(settings.kernels.experts)
        return {"experts": name}, backend

    def fused(self, settings: Settings, layout: Layout, shapes: Sequence[FusedShape]) -> dict[str, tuple[str, Any]]:
        """The backend and the kernel of each operation that is not left to XLA."""
        requested, chosen = settings.kernels.fused, {}
        # Under `deterministic` nothing is timed, so no kernel is known to be faster.
        if requested == "xla" or (requested == "auto" and settings.training.deterministic):
            return {}
        for shape in shapes:
            backends = self._fused_backends(layout.hardware, shape, present=layout.present)
            name = backends.names[0]
            is_forced = requested == "pallas"
            if name not in backends.candidates and not (is_forced and name == "pallas"):  # that one is interpreted
                continue
            choice = backends.choose(name if is_forced else "auto")
            is_raced = not is_forced and _is_timed(settings, layout)
            # Every process asks, even one whose own kernel has failed, or the others would wait for it.
            if (not is_raced or self._pays(backends, choice[0], shape)) and choice[0] != "xla":
                chosen[shape.operation] = choice
        return chosen

    def _pays(self, backends: Backends[Any], name: str, shape: FusedShape) -> bool:
        if shape not in self._beats_xla:
            self._beats_xla[shape] = processes.on_primary(lambda: name != "xla" and beats_xla(backends, name, shape))
        return self._beats_xla[shape]

    def nf4(
        self,
        settings: Settings,
        layout: Layout,
        sizes: tuple[tuple[int, ...], ...],
        dtype: jnp.dtype,
        products: Sequence[Product],
    ) -> tuple[str, Backend]:
        """For matrices of these sizes. It fuses those of the `products` that are faster so."""
        backends = self._nf4_backends(layout.hardware, sizes if layout.present else None, dtype)
        name, backend = backends.choose(settings.kernels.nf4)
        if _is_timed(settings, layout):
            # Every process asks, even one whose own kernel has failed, or the others would wait for it.
            verdicts = processes.on_primary(
                lambda: [name == "pallas" and self._fuses(backends, p, dtype) for p in products]
            )
        else:
            verdicts = [name == "pallas" and is_decoded_once(product, dtype) for product in products]
        fused = [product for product, is_fused in zip(products, verdicts, strict=True) if is_fused]
        return name, fusing(backend, fused) if name == "pallas" else backend

    def _fuses(self, backends: Backends[Backend], product: Product, dtype: jnp.dtype) -> bool:
        if product not in self._is_faster_fused:
            self._is_faster_fused[product] = is_faster_fused(backends, product, dtype)
        return self._is_faster_fused[product]


def step_products(frozen: Parameters, tokens: int, forward: ForwardPass) -> list[Product]:
    """What a micro-batch of so many tokens multiplies by frozen projections. The MLP takes a tile at a time."""
    tile = math.ceil(tokens / forward.remat.mlp_tiles)
    groups = ([frozen[name] for name in names] for names in joined_names(frozen, forward.fusions))
    products = {
        (tile if "mlp" in group[0].axes else tokens, sum(x.shape[-2] for x in group), group[0].shape[-1])
        for group in groups
        if group[0].kind == Kind.MATRIX
    }
    return sorted(products)


def _is_timed(settings: Settings, layout: Layout) -> bool:
    return layout.present and layout.hardware.is_gpu and not settings.training.deterministic


def _passes(remat: Remat) -> Passes:
    if remat.keeps_all:
        return "forward"
    return "saved" if SAVED_NAME in SAVED_ACTIVATIONS[remat.policy] else "recomputed"
