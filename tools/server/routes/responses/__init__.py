"""OpenAI's Responses API."""

from .handlers import ROUTES

__all__ = ["ROUTES"]
