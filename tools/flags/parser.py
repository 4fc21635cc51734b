"""Argument parsing in llama.cpp's manner."""

import argparse
import csv
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NoReturn

import pyllama

from ..console import run_tool

_VALUE = "\0"  # marks a value, which argparse might take for a flag, or drop if it is "--"; no real argument has a NUL
_TRUTHS = dict.fromkeys(("1", "true", "on", "enabled"), True) | dict.fromkeys(("0", "false", "off", "disabled"), False)
_PLACES = ("FILE", "FOLDER", "PATH", "MODEL", "USER/MODEL[:QUANT]")  # the metavars of flags that name one thing


class Parser(argparse.ArgumentParser):
    """Flags such as -sys have one dash and many letters, so argparse's guessing is kept from them."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False, add_help=False)
        self.add_argument("-h", "--help", "--usage", action="help", help="show this help")
        self.add_argument("--version", action="version", version=f"{prog} (pyllama) {pyllama.__version__}")
        self.add_argument("-v", "--verbose", "--log-verbose", action="store_true", help="log everything")
        self.add_argument("--log-disable", action="store_true", help="print no warnings or progress")

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """A flag is matched whole, and the word after it is its value even if that starts with a dash."""
        words = iter(sys.argv[1:] if argv is None else argv)
        flags: list[str] = []
        others: list[str] = []
        named: dict[str, str] = {}
        for word in words:
            if word == "--":
                others += words
            elif word.startswith("-"):
                flags += self._long_form(word, words, named)
            else:
                others.append(word)
        args = self.parse_args(flags + (["--", *others] if others else []))
        if args.log_disable:
            logging.disable()
        return args

    def run(self, argv: Sequence[str] | None, work: Callable[[argparse.Namespace], None]) -> int:
        """Run the command with these arguments, and return its exit status."""
        args = self.parse(argv)
        return run_tool(self.prog, args.verbose, lambda: work(args))

    def take_defaults(self, variables: Mapping[str, str]) -> None:
        """Where one of these environment variables is set, it gives the default of its flag."""
        for name, flag in variables.items():
            if text := os.environ.get(name):
                action = self._option_string_actions[flag]
                if action.nargs == 0:
                    if text.lower() not in _TRUTHS:
                        self.error(f"{name} must be one of {', '.join(_TRUTHS)}, not {text!r}")
                    value = _TRUTHS[text.lower()] == action.const
                else:
                    try:
                        value = self._get_value(action, text)
                        self._check_value(action, value)
                    except argparse.ArgumentError as error:
                        self.error(f"{name}: {error.message}")
                self.set_defaults(**{action.dest: value})

    def _long_form(self, word: str, following: Iterator[str], named: dict[str, str]) -> list[str]:
        """`named` has the file, folder or repository of each flag so far. A second would drop the first, unseen."""
        flag, equals, attached = word.partition("=")
        action = self._option_string_actions.get(flag.replace("_", "-"))
        if action is None:
            self.error(f"the flag {flag} is unknown or not supported")
        if action.nargs == 0:
            return [action.option_strings[-1] + equals + attached]
        if isinstance(action.nargs, int):
            values = [attached] if equals else []
            values += islice(following, action.nargs - len(values))
            if len(values) < action.nargs:
                self.error(f"{flag} needs {action.nargs} values")
            return [action.option_strings[-1], *(_VALUE + value for value in values)]
        value = attached if equals else next(following, None)
        if value is None:
            self.error(f"{flag} needs a value")
        names_one = isinstance(action, argparse._StoreAction) and action.metavar in _PLACES
        if names_one and (first := named.setdefault(action.dest, value)) != value:
            self.error(f"{flag} is given twice, as {first!r} and {value!r}; it takes one")
        return [f"{action.option_strings[-1]}={_VALUE}{value}"]

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        return super()._get_value(action, arg_string.removeprefix(_VALUE))

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def integer_from(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {highest}, not {text}")
        return int(text)

    return integer


def switch(group: argparse._ArgumentGroup, on: str, off: str, default: bool | None, help: str) -> None:
    name = on.split()[-1].removeprefix("--").replace("-", "_")
    group.add_argument(*on.split(), dest=name, action="store_true", default=default, help=help)
    group.add_argument(*off.split(), dest=name, action="store_false", default=default, help="the opposite")


def file_list(text: str) -> list[str]:
    """A name with a comma in it goes in double quotes."""
    try:
        names = next(csv.reader([text], strict=True))
    except csv.Error:
        names = []
    if not names or not all(names):
        raise argparse.ArgumentTypeError(f"must be file names with commas between them, not {text!r}")
    return names


def variables_for(flags: str) -> dict[str, str]:
    """For `take_defaults`: these flags, which are given without their dashes, by their usual variables."""
    return {f"LLAMA_ARG_{flag.upper().replace('-', '_')}": f"--{flag}" for flag in flags.split()}
