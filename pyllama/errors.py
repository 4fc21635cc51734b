"""Every failure that pyllama reports."""


class LlamaError(Exception):
    """The base of all of pyllama's exceptions."""


class ArgumentError(LlamaError, ValueError):
    """A value, shape or index that the call cannot take."""


class HandleError(LlamaError, TypeError):
    """A handle that was freed, or one of the wrong kind."""


class ModelFileError(LlamaError, ValueError):
    """A model file or checkpoint that is missing, damaged or inconsistent."""


class UnsupportedError(LlamaError):
    """A well-formed request for something that pyllama does not do."""


class ComputeError(LlamaError):
    """A computation that gave no usable result, such as logits that are not numbers."""


class NoCandidateError(ComputeError):
    """The samplers left no token to choose."""


class OutOfMemoryError(LlamaError, MemoryError):
    """The system refused an allocation."""


class ContextFullError(LlamaError, ValueError):
    """More tokens than the context holds."""


class TemplateError(LlamaError):
    """A chat template that is missing, or that cannot be compiled or rendered."""


class DownloadError(LlamaError, ValueError):
    """A model that could not be fetched from the hub."""


class OutputError(LlamaError):
    """A file that could not be written."""


class GrammarError(LlamaError, ValueError):
    """A grammar, schema or regular expression that cannot be used, or a token that it does not allow."""


class StateError(LlamaError):
    """Saved state that is missing, damaged, or from another model."""


class CancelledError(LlamaError):
    """Work that was cancelled before it had any result to give."""
