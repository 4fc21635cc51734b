"""llama-embedding."""
