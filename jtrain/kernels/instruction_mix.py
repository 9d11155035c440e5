"""The share of the matrix peak that the main loop of each of our kernels can reach, given its other instructions."""

# By compute capability, then by kernel and head size.
_SHARES: dict[tuple[int, int], dict[tuple[str, int | None], float]] = {
    (8, 0): {("pallas nf4_forward", None): 0.20},
    (8, 9): {("pallas nf4_forward", None): 0.41},
    (9, 0): {("pallas nf4_forward", None): 0.35},
}


def ceiling(kernel: str, capability: tuple[int, int], head_dim: int | None) -> float:
    """`kernel` is such as "mosaic attention_forward". It is 1.0 for a kernel or a GPU without figures."""
    width = (64 if head_dim <= 64 else 128) if head_dim and "attention" in kernel else None
    return _SHARES.get(capability, {}).get((kernel, width), 1.0)
