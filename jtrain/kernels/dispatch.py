"""Choosing between an operation's backends, and making the chosen one prove itself."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtrain import messages
from jtrain.errors import UserError, first_line
from jtrain.kernels.target import Target

Kernel = TypeVar("Kernel")

# Largest error as a share of the reference's root mean square, some five times what rounding gives.
_TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 0.15}


class KernelMismatch(Exception):
    """A kernel ran, and its result is wrong."""


def matmul_precision(dtype: jnp.dtype) -> contextlib.AbstractContextManager:
    """Left alone, a GPU rounds fp32 matmul inputs to ten bits."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


def choose(
    operation: str,
    requested: str,
    target: Target,
    load: Callable[[str], Kernel],
    check: Callable[[Kernel], None] | None,
) -> tuple[str, Kernel]:
    """The backend to use and its name. `auto` falls back aloud; a backend asked for by name does not.

    `check` raises if a kernel fails on the device. It is None when there is no device to run on.
    """
    key = f"kernels.{operation}"
    if requested == "pallas" and target.is_gpu and not target.has_bf16:
        raise UserError(f"{key}=pallas needs compute capability 8.0, which a {target.kind} lacks. Use {key}=auto.")
    if requested == "pallas" and not target.is_gpu:
        messages.note(f"{key}=pallas runs interpreted without a GPU, which is slow.")

    def verified(name: str) -> tuple[str, Kernel]:
        kernel = load(name)
        if check and (target.is_gpu or name != "xla"):  # XLA on a CPU is what the test suite runs
            check(kernel)
        return name, kernel

    def failure(name: str, error: Exception) -> str:
        return f"The {name} {operation} kernel failed its check on the {target.kind}: {first_line(error)}"

    # A compiler or a driver can raise anything, and a newer JAX may lack the lowering altogether.
    if requested == "auto" and target.has_bf16:
        try:
            return verified("pallas")
        except Exception as error:
            messages.warn(f"{failure('pallas', error)}\nUsing the slower xla backend instead.")
    name = "xla" if requested == "auto" else requested
    try:
        return verified(name)
    except Exception as error:
        remedy = "Check the driver and the JAX install." if name == "xla" else f"Use {key}=auto or {key}=xla."
        raise UserError(f"{failure(name, error)}\n{remedy}") from error


def require_close(results: Mapping[str, tuple[Any, Any]], dtype: Any) -> None:
    """Compares named pairs of a kernel's result and the reference's."""
    tolerance = _TOLERANCES[jnp.dtype(dtype).name]
    for name, pair in results.items():
        actual, expected = (np.asarray(array, np.float32) for array in pair)
        error = np.max(np.abs(actual - expected) / (np.abs(expected) + np.sqrt(np.mean(expected**2))))
        if not error <= tolerance:
            raise KernelMismatch(f"its {name} is off by {error:.2g} relative to the reference (limit {tolerance})")
