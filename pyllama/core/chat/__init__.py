"""Chat templates: Jinja in a sandbox, and the formats that llama.cpp knows by name."""
