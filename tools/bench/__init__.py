"""llama-bench."""
