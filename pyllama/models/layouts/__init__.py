"""Layouts of files that other programs than llama.cpp's converter write."""
