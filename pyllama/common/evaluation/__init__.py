"""Prefills a long text, for a model's perplexity, its divergence from another model, or an importance matrix."""
