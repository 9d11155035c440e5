"""The parts of `gpu_check.py`, and its report."""
