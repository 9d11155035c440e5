"""The mesh, and everything that crosses it."""
