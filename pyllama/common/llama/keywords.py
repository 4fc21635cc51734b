"""Lets a method take many keywords from its caller, and receive them as one dataclass."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from pyllama.errors import ArgumentError

P = ParamSpec("P")
Options = TypeVar("Options")
Owner = TypeVar("Owner")
Result = TypeVar("Result")

# Of older llama-cpp-python, its server and OpenAI's API, and still passed by frameworks. None would change a reply.
_WITHOUT_EFFECT = ("n_parts", "f16_kv", "low_vram", "mul_mat_q", "rpc_servers", "n_gqa", "streaming", "user")


def _unknown(name: str, method: str, known: Iterable[str]) -> ArgumentError:
    from difflib import get_close_matches  # slow to import

    advice = "".join(f"; did you mean {match!r}?" for match in get_close_matches(name, list(known), 1, 0.7))
    return ArgumentError(f"{'Llama()' if method == '__init__' else 'this call'} has no keyword {name!r}{advice}")


def takes(
    options: Callable[P, Options], positional: str = ""
) -> Callable[[Callable[[Owner, Options], Result]], Callable[Concatenate[Owner, P], Result]]:
    """`positional` names the fields that can also be given in order. An unknown keyword is refused."""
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
                    raise _unknown(name, method.__name__, known)
                warnings.warn(f"the keyword {name!r} is unknown, and has no effect", stacklevel=2)
            return method(self, options(**signature.bind(*args, **keywords).arguments))  # type: ignore[call-arg]

        owner = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        call.__signature__ = inspect.Signature([owner, *parameters])  # type: ignore[attr-defined]
        return call

    return decorate
