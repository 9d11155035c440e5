"""Hints for the cost model (`memory/cost.py`): trip counts and FLOPs that XLA cannot know, as named scopes."""

import contextlib

import jax


def trips(count: float) -> contextlib.AbstractContextManager:
    """Around a loop whose length depends on the data, or a branch: how often it runs if every token is a target."""
    return jax.named_scope(f"trips={count:.6f}")


def flops(count: int) -> contextlib.AbstractContextManager:
    """Around a Pallas call: the FLOPs of its matmuls."""
    return jax.named_scope(f"flops={count}")


def share(of_flops: float) -> contextlib.AbstractContextManager:
    """Around matmuls that skip blocks: the share of their FLOPs that remains."""
    return jax.named_scope(f"share={of_flops:.6f}")


def traffic(count: int) -> contextlib.AbstractContextManager:
    """Around a Pallas call that reads only a part of its inputs: the bytes that it reads and writes."""
    return jax.named_scope(f"bytes={count}")
