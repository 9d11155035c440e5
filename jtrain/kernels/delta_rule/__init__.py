"""The gated delta rule (Yang et al. 2024) of Qwen3.5's linear attention, and the convolution before it."""
