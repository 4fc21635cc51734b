"""llama-server: HTTP in front of the generation loop."""
