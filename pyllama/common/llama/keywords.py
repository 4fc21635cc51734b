"""Lets a method take many keywords from its caller, and receive them as one dataclass."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from pyllama.common.sampling import SamplingOptions
from pyllama.errors import ArgumentError

P = ParamSpec("P")
Options = TypeVar("Options")
Owner = TypeVar("Owner")
Result = TypeVar("Result")

# Beside the samplers' options: those of a call, and transformers' names for them.
_GENERATION_OPTIONS = """temperature max_tokens stop grammar response_format tools repeat_penalty presence_penalty
    frequency_penalty typical_p mirostat_mode max_new_tokens do_sample repetition_penalty"""
_WITHOUT_EFFECT = ("n_parts", "streaming")  # frameworks pass these, which only look like other keywords


def _refuse_if_meant(name: str, method: str, known: Iterable[str]) -> None:
    """Refuse an unknown keyword that is a misspelling or an option of generation, since it would change the reply."""
    from difflib import get_close_matches  # slow to import

    advice = "".join(f"; did you mean {match!r}?" for match in get_close_matches(name, list(known), 1, 0.8))
    if advice or name in _GENERATION_OPTIONS.split() or name in inspect.signature(SamplingOptions).parameters:
        raise ArgumentError(f"{'Llama()' if method == '__init__' else 'this call'} has no keyword {name!r}{advice}")


def takes(
    options: Callable[P, Options], positional: str = ""
) -> Callable[[Callable[[Owner, Options], Result]], Callable[Concatenate[Owner, P], Result]]:
    """`positional` names the fields that can also be given in order. An unknown keyword warns, or is refused."""
    known = inspect.signature(options).parameters
    order = positional.split()
    parameters = [known[name].replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in order]
    parameters += [known[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in known if name not in order]
    signature = inspect.Signature(parameters)

    def decorate(method: Callable[[Owner, Options], Result]) -> Callable[Concatenate[Owner, P], Result]:
        @functools.wraps(method)
        def call(self: Owner, /, *args: Any, **keywords: Any) -> Result:
            for name in [name for name in keywords if name not in known]:
                if keywords.pop(name) is not None and name not in _WITHOUT_EFFECT:
                    _refuse_if_meant(name, method.__name__, known)
                warnings.warn(f"the keyword {name!r} is unknown, and has no effect", stacklevel=2)
            return method(self, options(**signature.bind(*args, **keywords).arguments))  # type: ignore[call-arg]

        owner = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        call.__signature__ = inspect.Signature([owner, *parameters])  # type: ignore[attr-defined]
        return call

    return decorate
