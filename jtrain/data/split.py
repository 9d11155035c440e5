"""Holding out a share of a corpus for validation."""

from typing import NamedTuple

import numpy as np

from jtrain.data.corpus import Corpus
from jtrain.data.encoding import Kind
from jtrain.errors import UserError


class Spans(NamedTuple):
    """Documents, or parts of them, in a corpus."""

    starts: np.ndarray
    lengths: np.ndarray
    may_split: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus) -> "Spans":
        return cls(np.cumsum(corpus.lengths) - corpus.lengths, corpus.lengths, corpus.kinds == Kind.DOCUMENT)

    def where(self, chosen: np.ndarray) -> "Spans":
        return Spans(*(array[chosen] for array in self))


def split(corpus: Corpus, fraction: float, seq_len: int, source: str) -> tuple[Spans, Spans]:
    """For training and for validation. A record's side depends on its content alone, so twins stay together.

    A document that is itself more than the share, such as a book in one file, gives up its end instead.
    """
    spans = Spans.of(corpus)
    is_book = spans.may_split & (spans.lengths > max(fraction * spans.lengths.sum(), seq_len))
    held = (_uniform(corpus.keys) < fraction) & ~is_book if is_book.any() else hold_out(corpus.keys, fraction, source)
    tails = np.where(is_book, np.clip(np.rint(fraction * spans.lengths), 1, spans.lengths - 2), 0).astype(np.int64)
    train = spans._replace(lengths=spans.lengths - tails)
    # A tail begins one token early, because its first is no target.
    cut = np.where(is_book, spans.lengths - tails - 1, 0)
    return train.where(~held), Spans(spans.starts + cut, spans.lengths - cut, spans.may_split).where(held | is_book)


def hold_out(keys: np.ndarray, fraction: float, source: str) -> np.ndarray:
    """Which records to validate on, by their hashes: at least one, and not all."""
    draws = _uniform(keys)
    held = (draws < fraction) | (draws == draws.min())
    if held.all():
        raise UserError(f"{source} has too few different records for data.val_fraction. Add some, or set data.val.")
    return held


def _uniform(keys: np.ndarray) -> np.ndarray:
    """From 0 to 1. Checksums of similar texts are related, which multiplying and folding undoes."""
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(11)) / 2.0**53
