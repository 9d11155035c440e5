"""The decoder, and the records that make it a Qwen2, a Qwen3 or a Llama."""
