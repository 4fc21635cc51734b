"""Weight formats: one description of each, and its NumPy decoder."""

from pyllama.ggml.quants.codec import dequantize
from pyllama.ggml.quants.description import FileFormat, Format, Plain, Quant
from pyllama.ggml.quants.formats import FORMATS

__all__ = ["FORMATS", "FileFormat", "Format", "Plain", "Quant", "dequantize"]
