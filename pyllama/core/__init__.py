"""The llama-style core. It is handed its architecture and its backends, and imports neither."""
