"""Rotary position embeddings."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the long wavelengths by `factor`, keeps the short ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return kept * frequencies + (1 - kept) * frequencies / self.factor


class Rotation(NamedTuple):
    """The angles of a batch's positions, shared by all layers."""

    cos_bt1d: jax.Array
    sin_bt1d: jax.Array

    @classmethod
    def at(cls, positions_bt: jax.Array, head_dim: int, theta: float, scaling: Llama3Scaling | None) -> "Rotation":
        # Rounded to fp32 where transformers rounds: at late positions the last bit of a frequency shows.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        if scaling:
            frequencies = scaling.apply(frequencies)
        angles = positions_bt[:, :, None, None].astype(jnp.float32) * frequencies
        return cls(jnp.cos(angles), jnp.sin(angles))

    def apply(self, x_bthd: jax.Array) -> jax.Array:
        low, high = jnp.split(x_bthd.astype(jnp.float32), 2, axis=-1)
        cos, sin = self
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(x_bthd.dtype)
