"""The text that a user gives, in an argument or a file."""

import argparse
import re

from pyllama.errors import ArgumentError
from pyllama.files import read_text

from .parser import switch

_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def _decoded(data: bytes, origin: str, escape: bool) -> str:
    def unescaped(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[2].decode()) if match[2] else _ESCAPES.get(match[1], match[1])

    try:
        return (re.sub(rb"""\\(?:([nrt'"\\])|x([0-9a-fA-F]{2}))""", unescaped, data) if escape else data).decode()
    except UnicodeDecodeError as error:
        raise ArgumentError(f"the text of {origin} is not valid UTF-8 at byte {error.start}") from None


def argument_text(text: str, flag: str, escape: bool) -> str:
    """The text of a command-line argument. Bytes that are no text in the locale's encoding are tried as UTF-8."""
    try:
        return _decoded(text.encode(errors="surrogateescape"), flag, escape)
    except UnicodeEncodeError as error:  # Windows passes UTF-16 on unchecked
        raise ArgumentError(f"the text of {flag} has half a character at position {error.start}") from None


def with_escapes_read(text: str, origin: str) -> str:
    return _decoded(text.encode(), f"{origin}, with its escapes read (see --no-escape),", escape=True)


def without_final_line_end(text: str) -> str:
    """Editors end a file with one, which is no part of what was written."""
    return text.removesuffix("\n").removesuffix("\r") if text.endswith("\n") else text


def given_text(text: str | None, path: str | None, flags: tuple[str, str], escape: bool) -> str | None:
    """From an argument or a file. Backslashes in a file are only text."""
    if text is not None and path is not None:
        raise ArgumentError(f"give either {flags[0]} or {flags[1]}, not both")
    if path is not None:
        return without_final_line_end(read_text(path))
    return None if text is None else argument_text(text, flags[0], escape)


def add_corpus_flags(group: argparse._ArgumentGroup) -> None:
    """For the tools that prefill a long text in chunks."""
    group.add_argument("-f", "--file", metavar="FILE", help="the text")
    group.add_argument("-p", "--prompt", metavar="TEXT", help="the text itself, in place of a file")
    switch(group, "-e --escape", "--no-escape", False, r"read \n, \t and the like in the text (default: off)")
    group.add_argument("--chunks", type=_chunk_limit, metavar="N", help="most chunks to read (default: -1, all)")


def _chunk_limit(text: str) -> int | None:
    if not re.fullmatch("-1|0*[1-9][0-9]{0,9}", text):
        raise argparse.ArgumentTypeError(f"must be a number of chunks, or -1 for all, not {text}")
    return None if text == "-1" else int(text)


def corpus_text(args: argparse.Namespace) -> str | None:
    text = given_text(args.prompt, args.file, ("-p", "-f"), args.escape)
    return with_escapes_read(text, args.file) if text and args.file and args.escape else text
