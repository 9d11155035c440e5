"""Finding the rows of an embedding table that pretraining never touched."""

from collections.abc import Sequence

import numpy as np

_CHUNK = 8192
_SHORT = 0.3  # of the median length
_NEAR = 0.08  # of the row's own length; in SmolLM2, unused tokens are under 0.01 apart and ordinary ones over 0.6


def untrained_rows(table_vd: np.ndarray, candidates: Sequence[int]) -> list[int]:
    """Tokens that never occur all get the same updates, so their rows decay towards zero or towards each other.

    Tokens that were added afterwards usually sit at the mean.
    """
    ids = np.array(candidates)
    rows_cd = table_vd[ids].astype(np.float32)
    lengths_c = np.linalg.norm(rows_cd, axis=1)
    squares, total_d, nearest_c = [], np.zeros(table_vd.shape[1]), np.full(len(ids), np.inf)
    for start in range(0, len(table_vd), _CHUNK):
        chunk = table_vd[start : start + _CHUNK].astype(np.float32)
        squares.append(np.square(chunk).sum(1))
        total_d += chunk.sum(0)
        squared_distances = lengths_c[:, None] ** 2 + squares[-1] - 2 * rows_cd @ chunk.T
        is_other = ids[:, None] != start + np.arange(len(chunk))
        nearest_c = np.minimum(nearest_c, squared_distances.min(1, where=is_other, initial=np.inf))
    nearest_c = np.minimum(nearest_c, np.square(rows_cd - total_d / len(table_vd)).sum(1))
    is_short = lengths_c < _SHORT * np.sqrt(np.median(np.concatenate(squares)))
    return ids[is_short | (nearest_c <= (_NEAR * lengths_c) ** 2)].tolist()
