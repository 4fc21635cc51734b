"""Lets a method take many keywords from its caller, and receive them as one dataclass."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
Options = TypeVar("Options")
Owner = TypeVar("Owner")
Result = TypeVar("Result")


def takes(
    options: Callable[P, Options], positional: str = ""
) -> Callable[[Callable[[Owner, Options], Result]], Callable[Concatenate[Owner, P], Result]]:
    """`positional` names the fields that can also be given in order. An unknown keyword warns."""
    known = inspect.signature(options).parameters
    order = positional.split()
    parameters = [known[name].replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in order]
    parameters += [known[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in known if name not in order]
    signature = inspect.Signature(parameters)

    def decorate(method: Callable[[Owner, Options], Result]) -> Callable[Concatenate[Owner, P], Result]:
        @functools.wraps(method)
        def call(self: Owner, /, *args: Any, **keywords: Any) -> Result:
            for name in [name for name in keywords if name not in known]:
                warnings.warn(f"the keyword {name!r} is unknown, and has no effect", stacklevel=2)
                del keywords[name]
            return method(self, options(**signature.bind(*args, **keywords).arguments))  # type: ignore[call-arg]

        owner = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        call.__signature__ = inspect.Signature([owner, *parameters])  # type: ignore[attr-defined]
        return call

    return decorate
