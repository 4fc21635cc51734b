"""Finding, fetching and converting models. repository.py imports huggingface_hub, which is slow, so import it late."""
