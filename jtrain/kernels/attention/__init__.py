"""Causal grouped-query attention over packed sequences."""
