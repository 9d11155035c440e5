"""Flags and output of the commands but `train`. Each imports JAX only once its arguments are known to be good."""
