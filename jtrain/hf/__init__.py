"""Hugging Face's and llama.cpp's files, in and out."""
