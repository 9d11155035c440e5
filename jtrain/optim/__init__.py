"""Optax chains and learning-rate schedules."""
