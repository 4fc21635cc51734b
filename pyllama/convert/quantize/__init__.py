"""Quantizing: the file types, each tensor's type, and the rewriting."""
