"""The decoder of Qwen2, Qwen3 and Llama, its layers, and the description of its parameters."""
