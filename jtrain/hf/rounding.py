"""Writing fp32 weights in fewer bits."""

import zlib

import ml_dtypes
import numpy as np

from jtrain import messages
from jtrain.errors import TrainingError
from jtrain.hf.tensors import is_finite, require_finite
from jtrain.hf.weights import TABLES


def rounded(name: str, tensor: np.ndarray, dtype: np.dtype, stochastic: bool) -> np.ndarray:
    """`stochastic` rounds to either bf16 neighbour, the nearer the likelier, and the same way every time.

    A fine-tune starts exactly on bf16 values and often moves by less than half the gap to the next. Rounding to the
    nearest would take all such weights back to where they began.
    """
    if name == TABLES[0] and not is_finite(tensor) and any(map(is_finite, tensor)):
        # A base may come with such rows, and works as long as their tokens do not occur.
        messages.warn(f"Some rows of {name} are not finite, and are written as they are.")
        return tensor.astype(dtype, copy=False)
    require_finite(name, tensor)
    if stochastic and dtype == ml_dtypes.bfloat16 and tensor.dtype == np.float32:
        result = _to_either_neighbour(name, tensor).view(dtype)
    else:
        with np.errstate(over="ignore"):
            result = tensor.astype(dtype, copy=False)
    if result is not tensor and not is_finite(result):
        raise TrainingError(f"{name} has values that {result.dtype} cannot hold. Export the run with --dtype=float32.")
    return result


def _to_either_neighbour(name: str, tensor: np.ndarray) -> np.ndarray:
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 1 << 16, tensor.shape, np.uint16)
    bits = tensor.view(np.uint32) + noise
    bits >>= 16
    return bits.astype(np.uint16)
