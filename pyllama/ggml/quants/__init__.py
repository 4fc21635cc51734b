"""Weight formats: one description of each, and its NumPy decoder."""

from pyllama.ggml.quants.codec import dequantize
from pyllama.ggml.quants.description import Format, Plain, Quant, Stored
from pyllama.ggml.quants.formats import FORMATS

__all__ = ["FORMATS", "Format", "Plain", "Quant", "Stored", "dequantize"]
