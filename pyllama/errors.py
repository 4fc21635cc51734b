"""Every failure that pyllama reports."""


class LlamaError(Exception):
    """The base of all of pyllama's exceptions."""


class ArgumentError(LlamaError, ValueError):
    """A value, shape or index that the call cannot take."""


class HandleError(LlamaError, TypeError):
    """A handle that was freed, or one of the wrong kind."""


class ModelFileError(LlamaError):
    """A model file or checkpoint that is missing, damaged or inconsistent."""


class UnsupportedError(LlamaError):
    """A well-formed request for something that pyllama does not do."""


class ComputeError(LlamaError):
    """A computation that gave no usable result, such as logits that are not numbers."""


class OutOfMemoryError(LlamaError, MemoryError):
    """The system refused an allocation."""


class ContextFullError(LlamaError):
    """More tokens than the context holds."""


class TemplateError(LlamaError):
    """A chat template that is missing, or that cannot be compiled or rendered."""


class DownloadError(LlamaError):
    """A model that could not be fetched from the hub."""


class OutputError(LlamaError):
    """A file that could not be written."""
