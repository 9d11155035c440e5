"""Matrices in 4-bit NormalFloat (QLoRA, Dettmers et al. 2023), and products with them."""
