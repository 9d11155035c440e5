"""The device mesh, ZeRO, and runs of several processes."""
