"""A module or a package for each family of routes."""

from . import chat, completions, embeddings, lora, messages, metrics, native, responses, slots, status, tokens

_MODULES = (chat, completions, embeddings, lora, messages, metrics, native, responses, slots, status, tokens)

ROUTES = [route for module in _MODULES for route in module.ROUTES]
