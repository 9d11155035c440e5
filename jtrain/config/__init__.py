"""The schema of a run's settings, and the ways to fill it in."""
