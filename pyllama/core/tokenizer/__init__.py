"""Text to tokens, and back."""

from pyllama.core.tokenizer.vocab import Vocab

__all__ = ["Vocab"]
