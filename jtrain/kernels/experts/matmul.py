"""The grouped matmul with its gradient, for any backend, on dense or NF4 experts.

Axes: e expert, r row, i inputs, o outputs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.kernels.experts.groups import Groups
from jtrain.kernels.nf4.format import Nf4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InStack:
    """Stands in for all layers' frozen experts. A scan would copy each layer's out, the unused experts too."""

    layer: Array
    """The layers' numbers, of which the scan takes one."""
    stack: Callable[[], Array] = field(metadata={"static": True})
    """Behind a function, so that the scan leaves it alone."""

    @classmethod
    def of(cls, stack: Array) -> Any:
        # Pallas has signed 32-bit offsets into arrays of up to 4 GiB, which do not reach the far half of such bytes.
        is_out_of_reach = stack.dtype.itemsize == 1 and 2**31 < stack.size <= 2**32
        return stack if is_out_of_reach else cls(jnp.arange(len(stack)), lambda: stack)


class Matrices(NamedTuple):
    """One layer's, as a backend takes them."""

    values: Array
    """`[any number, o, i]`, or NF4's codes."""
    first: Array
    """Where expert 0 is in `values`."""
    scales: Array | None
    """Under NF4, `[e, o, i / BLOCK]`."""

    @property
    def shape(self) -> tuple[int, int]:
        _, outputs, columns = self.values.shape
        return outputs, columns if self.scales is None else 2 * columns


class Backend(Protocol):
    """Rows past the used tiles come out as zeros."""

    def product(self, x: Array, matrices: Matrices, groups: Groups, transposed: bool) -> Array:
        """`x @ matrix.T` if `transposed`, else `x @ matrix`. The matrix is rounded to the type of `x`."""

    def weight_gradient(self, d_ro: Array, x_ri: Array, groups: Groups) -> Array:
        """`[e, o, i]`: `d.T @ x` over each expert's rows."""


def grouped_matmul(backend: Backend, x_ri: Array, weight_eoi: Array | InStack | Nf4, groups: Groups) -> Array:
    """`[r, o]`, in the type of `x`. Only a plain array gets a gradient."""
    values, scales = (
        (weight_eoi.codes, weight_eoi.block_scales()) if isinstance(weight_eoi, Nf4) else (weight_eoi, None)
    )
    if isinstance(values, InStack):
        stack = values.stack()
        matrices = Matrices(stack.reshape(-1, *stack.shape[2:]), values.layer * stack.shape[1], scales)
        return _matmul(backend, False, x_ri, matrices, groups)
    is_dense = scales is None
    matrices = Matrices(values.astype(x_ri.dtype) if is_dense else values, jnp.int32(0), scales)
    return _matmul(backend, is_dense, x_ri, matrices, groups)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(backend: Backend, may_train: bool, x_ri: Array, matrices: Matrices, groups: Groups) -> Array:
    return backend.product(x_ri, matrices, groups, transposed=True)


def _forward(backend: Backend, may_train: bool, x_ri: Array, matrices: Matrices, groups: Groups) -> tuple[Array, tuple]:
    return _matmul(backend, may_train, x_ri, matrices, groups), (x_ri if may_train else None, matrices, groups)


def _backward(backend: Backend, may_train: bool, saved: tuple, d_ro: Array) -> tuple[Array, Any, None]:
    x_ri, matrices, groups = saved
    d_values: Any = backend.weight_gradient(d_ro, x_ri, groups) if may_train else None
    return backend.product(d_ro, matrices, groups, transposed=False), matrices._make((d_values, None, None)), None


_matmul.defvjp(_forward, _backward)
