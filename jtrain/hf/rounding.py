"""Writing fp32 weights in fewer bits."""

import zlib

import ml_dtypes
import numpy as np


def rounded(name: str, tensor: np.ndarray, dtype: np.dtype, stochastic: bool) -> np.ndarray:
    """`stochastic` rounds to either bf16 neighbour, the nearer the likelier, and the same way every time.

    A fine-tune starts exactly on bf16 values and often moves by less than half the gap to the next. Rounding to the
    nearest would take all such weights back to where they began.
    """
    if not stochastic or dtype != ml_dtypes.bfloat16 or tensor.dtype != np.float32:
        return tensor.astype(dtype, copy=False)
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 1 << 16, tensor.shape, np.uint16)
    bits = tensor.view(np.uint32) + noise
    bits >>= 16
    return bits.astype(np.uint16).view(dtype)
