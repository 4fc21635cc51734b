"""Every failure that pyllama reports."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
# What compiling a user's regular expression may raise. Flags that clash give a ValueError.
PATTERN_FAULTS = (re.error, ValueError, OverflowError, RecursionError)


class LlamaError(Exception):
    """The base of all of pyllama's exceptions. `field` is the part of a request that is at fault, if that is known."""

    field: str | None = None

    def __str__(self) -> str:
        return super().__str__() if self.field is None else f"{self.field}: {super().__str__()}"


class ArgumentError(LlamaError, ValueError):
    """A value, shape or index that the call cannot take."""


class FieldError(ArgumentError):
    """A bad value of a request's field. `problem` goes on from the field's name, which a front end may replace."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field

    def __str__(self) -> str:
        return f"{self.field} {self.args[1]}"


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


@contextmanager
def field_errors(field: str) -> Iterator[None]:
    """Marks the errors that are raised inside as faults of `field`."""
    try:
        yield
    except LlamaError as error:
        error.field = field
        raise


@contextmanager
def file_errors(path: object) -> Iterator[None]:
    """Names a file in the errors that its contents raise inside. A bad value there is the file's fault."""
    try:
        yield
    except (ModelFileError, UnsupportedError, ArgumentError) as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelFileError
        raise kind(f"{path}: {error}") from None


def freeing_on_failure(function: Callable[P, T]) -> Callable[P, T]:
    """A traceback keeps the variables of its frames, and so a device's memory, from the handler that wants to retry."""

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*args, **keywords)
        except LlamaError as error:
            import traceback

            cause: BaseException | None = error
            while cause:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__cause__
            del args, keywords
            raise

    return call
