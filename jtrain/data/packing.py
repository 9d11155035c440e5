"""Planning rows from lengths alone."""

import bisect
from collections import defaultdict

import numpy as np


def split_documents(starts: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Pieces of at most `width` tokens. They overlap by one, because a piece's first token is no target."""
    counts = -(-(lengths - 1) // (width - 1))
    document = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(document)) - np.repeat(np.cumsum(counts) - counts, counts)) * (width - 1)
    return starts[document] + offsets, np.minimum(lengths[document] - offsets, width)


def pack_in_order(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each piece, starting a new row whenever the next piece does not fit."""
    rows, row, free = np.empty(len(lengths), np.int64), -1, 0
    for piece, length in enumerate(lengths.tolist()):
        if length > free:
            row, free = row + 1, width
        rows[piece], free = row, free - length
    return rows


def pack_tightly(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each piece by best fit decreasing: longest first, each into the fullest row that takes it."""
    rows, row_count = np.empty(len(lengths), np.int64), 0
    rows_with_gap: defaultdict[int, list[int]] = defaultdict(list)
    gaps: list[int] = []  # the sorted keys of `rows_with_gap`
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        best = bisect.bisect_left(gaps, length)
        if best == len(gaps):
            row, gap, row_count = row_count, width, row_count + 1
        else:
            gap = gaps[best]
            row = rows_with_gap[gap].pop()
            if not rows_with_gap[gap]:
                del gaps[best]
        rows[piece] = row
        if left := gap - length:
            if not rows_with_gap[left]:
                bisect.insort(gaps, left)
            rows_with_gap[left].append(row)
    return rows
