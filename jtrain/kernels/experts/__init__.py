"""The grouped matmul of a mixture of experts: each row is multiplied by its own expert's matrix."""
