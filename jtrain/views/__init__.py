"""Looking at runs: in the terminal, and as a page. Nothing here imports JAX."""
