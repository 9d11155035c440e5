"""Custom kernels. An operation with several backends has a folder: a reference, the backends and their dispatch."""
