"""The devices that run graphs."""
