"""From a picture to the embeddings that stand for it in a prompt."""
