"""From files to models and adapters, with every tensor checked."""
