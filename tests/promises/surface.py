"""What is public today, as facts about each subject. Facts are chosen so that a compatible change only adds some.

It is found through the package's names and the installed commands, so that no module's path is part of it.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import os
import pkgutil
import re
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest.mock import patch

from starlette.applications import Starlette

import pyllama
from tests.promises.models import write_model
from tests.support.commands import ROOT, output

SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
_OURS = ("LLAMA_", "PYLLAMA_")
_PROTOCOLS = ("__call__", "__enter__", "__exit__")
# A user can reach these, but they are for pyllama's own use.
_INTERNAL = r"Llama\.engine|LlamaGrammar\(constraint|\w+Handler\.template|llama_token_data_array\.(?!size)"
_BY_MACHINE = ("llama-bench -t", "llama-bench --threads")  # their default


def _plain(value):
    """Its spelling if it is plain data, with an enum's member as its number."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(int(value))
    return repr(value) if value is None or isinstance(value, bool | float | str | bytes | tuple) else None


def parameters(name, function, skipped=0):
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[skipped:]):
        if stars := {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind):
            yield f"{name}({stars})", ["optional"]
            continue
        facts = [] if parameter.kind == parameter.KEYWORD_ONLY else [f"position {position}"]
        facts += [] if parameter.kind == parameter.POSITIONAL_ONLY else ["keyword"]
        if parameter.default is not parameter.empty:
            facts += ["optional"] + ([f"default {text}"] if (text := _plain(parameter.default)) else [])
        yield f"{name}({parameter.name})", facts


def _members(name, kind):
    """Those that pyllama defines, less a struct's fields, which are its parameters."""
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    own = {key for base in kind.__mro__ if base.__module__.startswith("pyllama") for key in vars(base)}
    for key in own - fields:
        if key.startswith("_") and key not in _PROTOCOLS:
            continue
        if inspect.isroutine(member := getattr(kind, key)):
            yield f"{name}.{key}", ["method"]
            if key not in ("__enter__", "__exit__"):
                takes_self = inspect.isfunction(inspect.getattr_static(kind, key))
                yield from parameters(f"{name}.{key}", member, skipped=takes_self)
        else:
            yield f"{name}.{key}", ["attribute"]


def _class(name, kind):
    public = [base.__name__ for base in kind.__mro__[1:-1] if base.__module__ == "builtins" or _is_public(base)]
    yield name, ["class", *(f"a kind of {base}" for base in public)]
    if name[0].islower() and not dataclasses.is_dataclass(kind):
        return  # a handle, which is opaque
    if inspect.isfunction(kind.__init__):
        yield from parameters(name, kind.__init__, skipped=1)
    yield from _members(name, kind)


def _is_public(kind):
    return getattr(pyllama, kind.__name__, None) is kind


def _result(function):
    if function.__name__.endswith(("_default_params", "_params_default")) and (made := function()) == type(made)():
        yield f"gives a default {type(made).__name__}"


def _attributes_of_a_llama():
    with (
        tempfile.TemporaryDirectory() as folder,
        pyllama.Llama(write_model(Path(folder), "plain"), vocab_only=True) as llm,
    ):
        return {f"Llama.{key}": ["attribute"] for key in vars(llm) if not key.startswith("_")}


def _names():
    for name in pyllama.__all__:
        value = getattr(pyllama, name)
        if inspect.isclass(value):
            yield from _class(name, value)
        elif inspect.isfunction(value):
            yield name, ["function", *_result(value)]
            yield from parameters(name, value)
        else:
            yield name, [f"equals {text}"] if (text := _plain(value)) else []


def library():
    found = dict(_names()) | _attributes_of_a_llama()
    return ((subject, facts) for subject, facts in found.items() if not re.match(_INTERNAL, subject))


class _Caught(BaseException):
    pass


def _arguments_at(owner, method, command, *words):
    """Runs a command until it calls that method."""

    def catch(*args, **keywords):
        raise _Caught(args, keywords)

    with patch.object(owner, method, catch), patch.object(sys, "argv", [command, *words]):
        try:
            pkgutil.resolve_name(SCRIPTS[command])()
        except _Caught as caught:
            return caught.args
    raise AssertionError(f"{command} never called {method}")


def _parser(command):
    [parser, *_], _ = _arguments_at(argparse.ArgumentParser, "print_help", command, "--help")
    return parser


def _default(action):
    """Where the parser leaves it to a later step, the help has it."""
    if action.nargs != 0 and action.default is not None:
        return _plain(action.default)
    stated = re.search(r"\(default: (-?[\d.]+)[,)]", action.help or "")
    return stated and stated[1]


def flags():
    for command in SCRIPTS:
        yield command, ["command"]
        for action in [] if command == "pyllama" else _parser(command)._actions:
            for subject in (f"{command} {flag}" for flag in action.option_strings):
                facts = [f"takes {1 if action.nargs is None else action.nargs}"]
                facts += [f"choice {choice}" for choice in action.choices or ()]
                default = subject not in _BY_MACHINE and _default(action)
                yield subject, facts + ([f"default {default}"] if default else [])


@contextlib.contextmanager
def _variables_read():
    names = set()

    class Watched(dict):
        def get(self, name, default=None):
            names.add(name)
            return super().get(name, default)

    with patch.object(os, "environ", Watched(os.environ)):
        yield names


def variables():
    """Those that the source reads by name, and those that the server looks up in place of its flags."""
    source = "".join(path.read_text("utf-8") for top in ("pyllama", "tools") for path in (ROOT / top).rglob("*.py"))
    with _variables_read() as names:
        _parser("llama-server")
    names |= set(re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', source))
    return ((name, ["read"]) for name in names if name.startswith(_OURS))


def routes():
    _, keywords = _arguments_at(Starlette, "__init__", "llama-server", "-m", "unread.gguf", "--port", "0")
    for route in keywords["routes"]:
        yield re.sub(r"\{.*?\}", "{}", route.path), sorted(route.methods)


def today():
    """From a process of its own, since a command sets signal handlers."""
    return json.loads(output("python", "-m", __spec__.name))


if __name__ == "__main__":
    for variable in [name for name in os.environ if name.startswith("LLAMA_")]:  # they would change defaults
        del os.environ[variable]
    print(json.dumps({part.__name__: dict(part()) for part in (library, flags, variables, routes)}))
