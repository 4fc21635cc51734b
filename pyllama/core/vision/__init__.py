"""From an image to the embeddings that stand for it in a prompt."""
