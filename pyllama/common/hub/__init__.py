"""Chooses and fetches a repository's files. It imports huggingface_hub, which is slow, so callers import it late."""

from pyllama.common.hub.choice import choose_gguf, choose_prediction_layer, choose_projector
from pyllama.common.hub.repository import Repository

__all__ = ["Repository", "choose_gguf", "choose_prediction_layer", "choose_projector"]
