"""NF4 products in plain XLA, for any device."""

from dataclasses import dataclass

from jax import Array

from jtrain.kernels.nf4.format import decode


@dataclass(frozen=True)
class XlaNf4:
    def forward(self, x_ni: Array, codes: Array, scales: Array) -> Array:
        return x_ni @ decode(codes, scales).astype(x_ni.dtype).T

    def backward(self, d_no: Array, codes: Array, scales: Array) -> Array:
        return d_no @ decode(codes, scales).astype(d_no.dtype)
