"""The share of the matrix peak that the main loop of each of our kernels can reach, given its other instructions.

The figures are compiled, not measured: `scripts/machine_code.py` prints them, and says how. They hold in 16 bits.
"""

_ARCHITECTURES = (8, 0), (8, 9), (9, 0)

# By kernel and head size, for an A100, an L4 and an H100.
_SHARES: dict[tuple[str, int | None], tuple[float | None, ...]] = {
    ("pallas attention_forward", 64): (1.0, 1.0, 0.60),
    ("pallas attention_dq", 64): (1.0, 1.0, 0.79),
    ("pallas attention_dkv", 64): (1.0, 1.0, 0.89),
    ("pallas attention_forward", 128): (1.0, 1.0, 1.0),
    ("pallas attention_dq", 128): (1.0, 1.0, 1.0),
    ("pallas attention_dkv", 128): (1.0, 1.0, 1.0),
    ("mosaic attention_forward", 64): (None, None, 1.0),
    ("mosaic attention_dq", 64): (None, None, 1.0),
    ("mosaic attention_dkv", 64): (None, None, 1.0),
    ("mosaic attention_forward", 128): (None, None, 1.0),
    ("mosaic attention_dq", 128): (None, None, 1.0),
    ("mosaic attention_dkv", 128): (None, None, 1.0),
    ("pallas nf4_forward", None): (1.0, 1.0, 1.0),
    ("pallas nf4_backward", None): (1.0, 1.0, 1.0),
}

# These have an L4's matrix instruction, and take at least as many cycles for it.
_LIKE_AN_L4 = (8, 6), (12, 0)


def ceiling(kernel: str, capability: tuple[int, int], head_dim: int | None) -> float:
    """Returns 1.0 for a kernel or a GPU without figures.

    `kernel` is the backend and the call's name, such as "mosaic attention_forward". Only attention uses `head_dim`.
    """
    architecture = (8, 9) if capability in _LIKE_AN_L4 else capability
    shares = _SHARES.get((kernel, None)) or _SHARES.get((kernel, _nearest_head_dim(head_dim)))
    if shares is None or architecture not in _ARCHITECTURES:
        return 1.0
    return shares[_ARCHITECTURES.index(architecture)] or 1.0


def _nearest_head_dim(head_dim: int | None) -> int | None:
    """Wider heads than 128 take other tilings, which have no figures."""
    if head_dim is None or head_dim > 128:
        return None
    return 64 if head_dim <= 64 else 128
