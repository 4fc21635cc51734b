"""Turns a Hugging Face checkpoint into a GGUF file."""
