"""Training a Flax model of your own, and the tabular example that is built on it."""
