"""llama-cli's flags, which are llama.cpp's."""

import argparse
from collections.abc import Callable

from ..flags.adapters import add_adapter_flags
from ..flags.chat import add_chat_flags
from ..flags.grammar import add_grammar_flags
from ..flags.model import add_context_flags, add_model_flags, add_shift_flags
from ..flags.parser import Parser, integer_from, switch
from ..flags.sampling import add_sampling_flags
from ..flags.speculation import add_speculation_flags
from ..flags.vision import add_vision_flags

CHAT_ONLY = {
    "system_prompt": "a system prompt",
    "system_prompt_file": "a system prompt",
    "chat_template": "a chat template",
    "chat_template_file": "a chat template",
    "chat_template_kwargs": "--chat-template-kwargs",
    "reasoning": "--reasoning",
    "reasoning_effort": "--reasoning-effort",
    "reasoning_preserve": "--reasoning-preserve",
}


def _add_prompt_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-p", "--prompt", help="the first message, or the text to complete")
    add("-f", "--file", metavar="FILE", help="read the prompt from a file")
    add("-sys", "--system-prompt", metavar="PROMPT", help="the system message")
    add("-sysf", "--system-prompt-file", metavar="FILE", help="read the system message from a file")
    switch(group, "-e --escape", "--no-escape", True, r"read \n, \t and the like in -p, -sys and -r (default)")
    add("-n", "--predict", "--n-predict", type=integer_from(-2), default=-1, metavar="N", help="most tokens in a reply")
    add("-r", "--reverse-prompt", action="append", default=[], metavar="TEXT", help="end a reply at TEXT; repeatable")
    switch(
        group, "-cnv --conversation", "-no-cnv --no-conversation", None, "chat (default if the model has a template)"
    )
    add("-st", "--single-turn", action="store_true", help="exit after one reply")
    add("-i", "--interactive", action="store_true", help="without chat, ask for more text after each reply")
    add("-if", "--interactive-first", action="store_true", help="as -i, and ask before the first reply too")
    add("--in-prefix", default="", metavar="TEXT", help="under -i, put TEXT before what is typed")
    add("--in-suffix", default="", metavar="TEXT", help="under -i, put TEXT after it")
    add("--verbose-prompt", action="store_true", help="list the prompt's tokens")
    add("-sp", "--special", action="store_true", help="print control tokens")
    switch(group, "--display-prompt", "--no-display-prompt", True, "print the text that is being completed (default)")
    switch(group, "--show-timings", "--no-show-timings", None, "print the speed of each reply (default on a terminal)")
    switch(group, "--perf", "--no-perf", None, "accepted, with no effect")
    add("-co", "--color", choices=("on", "off", "auto"), help="accepted; the output has no colour")
    add("--simple-io", action="store_true", help="read input without line editing")


def _add_memory_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add_shift_flags(group)
    add("--prompt-cache", metavar="FILE", help="keep the prompt's cache in a file, to start sooner next time")
    add("--prompt-cache-all", action="store_true", help="keep replies and later prompts in it too")
    add("--prompt-cache-ro", action="store_true", help="only read it")


def _add_diffusion_flags(group: argparse._ArgumentGroup) -> None:
    """Those of llama.cpp's llama-diffusion-cli."""

    def add(name: str, kind: Callable[[str], float], help: str) -> None:
        group.add_argument(f"--diffusion-{name}", type=kind, metavar="F" if kind is float else "N", help=help)

    add("steps", integer_from(1), "passes over the text (default: one for each token, up to 256)")
    add("block-length", integer_from(0), "unmask from the left, in blocks of N tokens (default for LLaDA: 32)")
    add("eps", float, "unmask anywhere, as time falls from 1 to F (default for the others: 0.001)")
    add("algorithm", integer_from(0, 4), "the order: 0 or 3 random, 1 entropy, 2 margin, 4 confidence (default)")
    add("alg-temp", float, "the temperature of that order (default: 0)")
    add("cfg-scale", float, "the scale of classifier-free guidance (default: 0, which is none)")
    add("add-gumbel-noise", float, "accepted, with no effect: --temp already samples so")
    help = "show the text after each step, on standard error"
    group.add_argument("--diffusion-visual", action="store_true", default=None, help=help)


def make_parser(name: str, description: str) -> Parser:
    parser = Parser(name, description)
    add_model_flags(parser.add_argument_group("model"))
    add_adapter_flags(parser.add_argument_group("adapters"))
    _add_prompt_flags(parser.add_argument_group("prompt and reply"))
    images = parser.add_argument_group("images")
    help = "an image for the first prompt; repeatable, or several with commas between"
    images.add_argument("--image", action="append", default=[], metavar="FILE", help=help)
    add_vision_flags(images)
    add_chat_flags(parser.add_argument_group("chat"))
    add_sampling_flags(parser.add_argument_group("sampling", "A model's file may set other defaults."))
    add_grammar_flags(parser.add_argument_group("constrained output"))
    add_speculation_flags(parser.add_argument_group("speculative decoding"))
    _add_diffusion_flags(parser.add_argument_group("diffusion models"))
    context = parser.add_argument_group("context")
    add_context_flags(context, 0, "tokens of context (default: the model's, or as many as fit in memory)")
    _add_memory_flags(context)
    return parser
