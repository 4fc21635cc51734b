"""What a context remembers of its sequences."""
