"""Rotary position embeddings (RoPE): their settings in a `config.json`, their scalings, and the rotation.

Axes: b batch, t position, h head, d head size.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jtrain.errors import UserError
from jtrain.models.families import positive
from jtrain.stored import StoredAs, stored_names, to_stored


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation: it slows every frequency by `factor`."""

    factor: Annotated[float, StoredAs("factor")]

    def apply(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return frequencies / self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's RoPE scaling: it slows the long wavelengths by `factor`, keeps the short ones, and blends between."""

    factor: Annotated[float, StoredAs("factor")]
    low_freq_factor: Annotated[float, StoredAs("low_freq_factor")]
    high_freq_factor: Annotated[float, StoredAs("high_freq_factor")]
    original_max_position_embeddings: Annotated[float, StoredAs("original_max_position_embeddings")]

    def apply(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return kept * frequencies + (1 - kept) * frequencies / self.factor


@dataclass(frozen=True)
class YarnScaling:
    """YaRN (Peng et al. 2023). It blends by the frequency's number, and sharpens the attention by `magnitude`."""

    factor: Annotated[float, StoredAs("factor")]
    original_max_position_embeddings: Annotated[float, StoredAs("original_max_position_embeddings")]
    beta_fast: Annotated[float, StoredAs("beta_fast")] = 32
    """A frequency that turns so often within the original positions is kept."""
    beta_slow: Annotated[float, StoredAs("beta_slow")] = 1
    attention_factor: Annotated[float | None, StoredAs("attention_factor")] = None
    mscale: Annotated[float | None, StoredAs("mscale")] = None
    mscale_all_dim: Annotated[float | None, StoredAs("mscale_all_dim")] = None
    truncate: Annotated[bool, StoredAs("truncate")] = True

    def apply(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        count, most_turns = len(frequencies), self.original_max_position_embeddings / (2 * math.pi)
        first, last = (count * math.log(most_turns / turns, theta) for turns in (self.beta_fast, self.beta_slow))
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        kept = 1 - np.clip((np.arange(count, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
        return kept * frequencies + (1 - kept) * (frequencies / self.factor)

    @property
    def magnitude(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth


Scaling = LinearScaling | Llama3Scaling | YarnScaling

_SCALINGS: dict[str, type[Scaling]] = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}
ROPE_FIELDS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", *stored_names(Llama3Scaling))
"""Those that any kind of RoPE may have."""
_UNREAD = ("finetuned", "mrope_section", "mrope_interleaved")  # for text, the three axes of M-RoPE are one


def parse_rope(
    config: Mapping[str, Any], max_positions: int, may_be_partial: bool
) -> tuple[float, Scaling | None, float]:
    """Theta, the scaling, and the share of a head that rotates.

    transformers 4 writes `rope_theta` and `rope_scaling`; version 5 writes both into `rope_parameters`.
    """
    for name in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(name) or {}, dict):
            raise UserError(f"{name} must be a JSON object.")
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kinds = {str(given[name]) for name in ("rope_type", "type") if given.get(name)} - {"default"}
    scaling = _SCALINGS.get(" ".join(kinds))
    known = {*ROPE_FIELDS, *_UNREAD, *(stored_names(scaling) if scaling else ())}
    is_partial = given.get("partial_rotary_factor", 1) != 1
    if (kinds and not scaling) or given.keys() - known or (is_partial and not may_be_partial):
        raise UserError(
            f"the RoPE settings {given} are not supported. Use a model with plain RoPE, or with a scaling of type "
            f"{', '.join(_SCALINGS)}."
        )
    beside = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    rope = {"rope_theta": 10_000, "original_max_position_embeddings": max_positions} | beside | given
    is_added = scaling in (LinearScaling, YarnScaling) and "rope_theta" not in beside | given
    if is_added and "rope_theta" in (
        config.get("rope_parameters") or {}
    ):  # transformers would lose it, and take 10,000
        raise UserError("rope_scaling hides the rope_theta in rope_parameters. Move its fields into rope_parameters.")
    theta = float(positive(rope, "rope_theta", whole=False))
    share = positive(rope, "partial_rotary_factor", 0.25, whole=False) if may_be_partial else 1
    if scaling is YarnScaling:
        if theta == 1:
            raise UserError("YaRN needs a rope_theta other than 1.")
        original = positive(rope, "original_max_position_embeddings", whole=False)
        numbers = {
            name: positive(rope, name, whole=False)
            for name in stored_names(scaling)
            if name != "truncate" and rope.get(name)
        }
        numbers = {"factor": max_positions / original} | numbers
        return theta, YarnScaling(**numbers, truncate=bool(rope.get("truncate", True))), share
    if scaling is None:
        return theta, None, share
    return theta, scaling(*(positive(rope, name, whole=False) for name in stored_names(scaling))), share


def rope_fields(theta: float, scaling: Scaling | None) -> dict[str, Any]:
    """transformers 4 reads the first two, and takes 10,000 and no scaling without a word. Version 5 reads either."""
    base = {"rope_theta": theta}
    if scaling is None:
        return base | {"rope_scaling": None, "rope_parameters": {"rope_type": "default", **base}}
    kind = next(name for name, each in _SCALINGS.items() if isinstance(scaling, each))
    given = {name: x for name, x in to_stored(scaling).items() if x != getattr(type(scaling), name, None)}
    return base | {
        "rope_scaling": {"rope_type": kind, **given},
        "rope_parameters": {"rope_type": kind, **given, **base},
    }


class Rotation(NamedTuple):
    """RoPE at a batch's positions, shared by all layers. It turns the first dimensions of a head, or all."""

    cos_bt1d: Array
    sin_bt1d: Array

    @classmethod
    def at(cls, positions_bt: Array, rotary_dim: int, theta: float, scaling: Scaling | None) -> "Rotation":
        # Rounded to fp32 where transformers rounds: at late positions the last bit of a frequency shows.
        exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        if scaling:
            frequencies = scaling.apply(frequencies, theta)
        angles = positions_bt[:, :, None, None].astype(jnp.float32) * frequencies
        if isinstance(scaling, YarnScaling):
            return cls(jnp.cos(angles) * scaling.magnitude, jnp.sin(angles) * scaling.magnitude)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def apply(self, x_bthd: Array) -> Array:
        (cos, sin), half = self, self.cos_bt1d.shape[-1]
        low, high = jnp.split(x_bthd[..., : 2 * half].astype(jnp.float32), 2, axis=-1)
        turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(x_bthd.dtype)
        return turned if turned.shape == x_bthd.shape else jnp.concatenate([turned, x_bthd[..., 2 * half :]], axis=-1)
