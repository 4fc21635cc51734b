"""A module or a package for each family of routes."""

from . import chat, completions, embeddings, lora, metrics, slots, status, tokens
from .messages import handlers as _messages
from .native import handlers as _native
from .responses import handlers as _responses

_MODULES = (chat, completions, embeddings, lora, _messages, metrics, _native, _responses, slots, status, tokens)

ROUTES = [route for module in _MODULES for route in module.ROUTES]
