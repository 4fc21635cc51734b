"""Contexts: they run batches through a model, and hold the results."""
