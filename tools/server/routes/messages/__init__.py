"""Anthropic's Messages API."""

from .handlers import ROUTES

__all__ = ["ROUTES"]
