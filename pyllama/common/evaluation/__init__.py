"""Reads a long text with a model, for its perplexity, its divergence from another model, or an importance matrix."""
