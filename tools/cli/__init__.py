"""llama-cli and llama-completion."""
