"""What a language model is trained to minimise."""
