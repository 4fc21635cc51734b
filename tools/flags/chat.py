"""The flags that choose a chat template, and say what becomes of reasoning."""

import argparse
import json
from typing import Any

from pyllama.errors import ArgumentError
from pyllama.files import read_text

from .parser import integer_from, switch


def add_chat_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--chat-template", metavar="TEMPLATE", help="a built-in template's name, or Jinja (default: the model's)")
    add("--chat-template-file", metavar="FILE", help="read the template from a file")
    add("--chat-template-kwargs", metavar="JSON", help="an object of more variables for the template")
    add("-rea", "--reasoning", choices=("on", "off", "auto"), help="ask the template for reasoning, or for none")
    efforts = ("default", "none", "minimal", "low", "medium", "high", "xhigh", "max")
    add("--reasoning-effort", choices=efforts, help="how much to think; none switches thinking off")
    help = "keep the reasoning of earlier turns in the prompt (default: as the template does)"
    switch(group, "--reasoning-preserve", "--no-reasoning-preserve", None, help)
    add("--reasoning-format", choices=("auto", "deepseek", "none"), help="none leaves reasoning in the reply")
    help = "end reasoning after N tokens (default: -1, no limit)"
    add("--reasoning-budget", type=integer_from(-1), default=-1, metavar="N", help=help)
    switch(group, "--jinja", "--no-jinja", True, "accepted; templates are always Jinja")
    add("--special-in-messages", action="store_true", help="read control tokens that are spelled out in messages")


def given_template(args: argparse.Namespace) -> str | None:
    if args.chat_template is not None and args.chat_template_file is not None:
        raise ArgumentError("give either --chat-template or --chat-template-file, not both")
    given: str | None = args.chat_template
    return given if args.chat_template_file is None else _template_in(args.chat_template_file)


def _template_in(path: str) -> str:
    """A checkpoint's JSON files hold one too, and as Jinja they would render without complaint."""
    if not (text := read_text(path)).strip():
        raise ArgumentError(f"{path} holds no template")
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not isinstance(settings, dict):
        return text
    if not isinstance(template := settings.get("chat_template"), str):
        raise ArgumentError(f'{path} is JSON, but its "chat_template" is not the text of a template')
    return template


def given_reasoning(args: argparse.Namespace) -> bool | None:
    return {"on": True, "off": False}.get(args.reasoning)


def template_arguments(args: argparse.Namespace) -> dict[str, Any]:
    try:
        arguments = json.loads(args.chat_template_kwargs or "{}")
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"--chat-template-kwargs is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ArgumentError("--chat-template-kwargs must be a JSON object")
    effort = None if args.reasoning_effort == "default" else args.reasoning_effort
    flags = {"reasoning_effort": effort, "preserve_reasoning": args.reasoning_preserve}
    return arguments | {name: value for name, value in flags.items() if value is not None}
