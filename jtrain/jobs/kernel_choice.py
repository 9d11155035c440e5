"""Choosing a run's kernels: by the config, by their checks, and by timing them on the run's own work."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from jtrain.config.schema import Settings
from jtrain.data.batches import BatchSource
from jtrain.data.packing import Sequences
from jtrain.errors import UserError
from jtrain.kernels.attention.dispatch import Attention, AttentionShape, Passes, attention_backends, fastest_attention
from jtrain.kernels.attention.flash import SAVED_NAME
from jtrain.kernels.dispatch import Backends
from jtrain.kernels.nf4.dispatch import Product, fusing, is_decoded_once, is_faster_fused, nf4_backends
from jtrain.kernels.nf4.format import Backend
from jtrain.models.remat import SAVED_ACTIVATIONS, Remat
from jtrain.parallel import processes
from jtrain.parallel.layout import Machine
from jtrain.parameters import Weights, is_projection


class KernelChooser:
    """Serves one start, which may compile several steps before one fits. It checks and times nothing twice.

    Attention is timed on the first micro-batch of `feed`. `all_rows` are all that the kernels will ever be given.
    """

    def __init__(self, feed: BatchSource | None = None, all_rows: Sequence[Sequences] = ()) -> None:
        self._feed = feed
        self._documents = max((rows.documents for rows in all_rows), default=None)
        self._attention_backends = functools.cache(attention_backends)
        self._nf4_backends = functools.cache(nf4_backends)
        self._fastest_attention: dict[tuple[AttentionShape, Passes], str] = {}
        self._is_faster_fused: dict[Product, bool] = {}

    def attention(
        self, settings: Settings, machine: Machine, shape: AttentionShape, recompute: Remat
    ) -> tuple[str, Attention]:
        requested, repeatable = settings.kernels.attention, settings.training.deterministic
        if repeatable and requested == "cudnn":
            raise UserError(
                "cuDNN sums gradients in any order. Under training.deterministic, use kernels.attention=auto."
            )
        shape, feed = shape._replace(documents=self._documents), self._feed
        backends = self._attention_backends(machine.target, shape, present=machine.present, repeatable=repeatable)
        has_rivals = requested == "auto" and len(backends.candidates) > 2
        if feed is None or not has_rivals or not _is_timed(settings, machine):
            return backends.choose(requested)
        passes = _passes(recompute)

        def race() -> str:
            return fastest_attention(backends, shape, feed.at(0).batch.positions[0, : shape.batch], passes)

        if (shape, passes) not in self._fastest_attention:
            self._fastest_attention[shape, passes] = processes.on_primary(race)
        return backends.choose(requested, self._fastest_attention[shape, passes])

    def nf4(
        self,
        settings: Settings,
        machine: Machine,
        sizes: tuple[tuple[int, ...], ...],
        dtype: jnp.dtype,
        products: Sequence[Product],
    ) -> tuple[str, Backend]:
        """For matrices of these sizes. It fuses those of the `products` that are faster so."""
        backends = self._nf4_backends(machine.target, sizes if machine.present else None, dtype)
        name, backend = backends.choose(settings.kernels.nf4)
        if _is_timed(settings, machine):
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


def step_products(frozen: Weights, tokens: int, recompute: Remat) -> list[Product]:
    """What a micro-batch of so many tokens multiplies by frozen projections. The MLP takes a tile at a time."""
    tile = math.ceil(tokens / recompute.mlp_tiles)
    products = {
        (tile if ".mlp." in name else tokens, weight.shape[1], weight.shape[2])
        for name, weight in frozen.items()
        if is_projection(name)
    }
    return sorted(products)


def _is_timed(settings: Settings, machine: Machine) -> bool:
    return machine.present and machine.target.is_gpu and not settings.training.deterministic


def _passes(recompute: Remat) -> Passes:
    if recompute.keeps_all:
        return "forward"
    return "saved" if SAVED_NAME in SAVED_ACTIVATIONS[recompute.remat] else "recomputed"
