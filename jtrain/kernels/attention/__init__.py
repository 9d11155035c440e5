"""Causal grouped-query attention over packed rows."""
