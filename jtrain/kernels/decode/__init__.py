"""Decode attention: one new query of each sequence, over the filled part of its KV cache."""
