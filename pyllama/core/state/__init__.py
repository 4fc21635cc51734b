"""Saved state: a context's sequences as bytes, and back."""
