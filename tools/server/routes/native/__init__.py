"""llama.cpp's own completion routes."""

from .handlers import ROUTES

__all__ = ["ROUTES"]
