"""Checks and measures a GPU in one command, with no download: `python -m benchmarks.gpu`. See docs/backends.md."""
