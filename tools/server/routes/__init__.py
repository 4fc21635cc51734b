"""One module for each family of routes."""

from . import chat, completions, embeddings, status

ROUTES = [route for module in (chat, completions, embeddings, status) for route in module.ROUTES]
