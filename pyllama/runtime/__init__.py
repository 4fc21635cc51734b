"""Opens models, contexts and projectors, by joining the architectures, the core and the backends."""
