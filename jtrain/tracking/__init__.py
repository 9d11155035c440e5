"""Recording a run's events, and showing them. Nothing here imports JAX."""
