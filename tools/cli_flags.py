"""llama-cli's flags, which are llama.cpp's, and the options that they stand for."""

import argparse
from dataclasses import fields, replace

from pyllama.common.sampling import SamplingOptions
from pyllama.ggml.metadata import Metadata

from .arguments import Parser, integer_from, switch
from .model_flags import add_context_flags, add_model_flags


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
    add("--jinja", action="store_true", help="accepted; templates are always Jinja")
    add("--special-in-messages", action="store_true", help="read control tokens that are spelled out in messages")
    add("-sp", "--special", action="store_true", help="print control tokens")
    switch(group, "--display-prompt", "--no-display-prompt", True, "print the text that is being completed (default)")
    switch(group, "--show-timings", "--no-show-timings", None, "print the speed of each reply (default on a terminal)")
    switch(group, "--perf", "--no-perf", None, "accepted, with no effect")
    add("-co", "--color", choices=("on", "off", "auto"), help="accepted; the output has no colour")
    add("--simple-io", action="store_true", help="read input without line editing")


def _add_sampling_flags(group: argparse._ArgumentGroup) -> None:
    usual = SamplingOptions()
    group.add_argument("-s", "--seed", type=integer_from(-1, 2**32 - 1), metavar="N", help="(default: -1, at random)")
    for flags, name, meaning in (
        ("--temp --temperature", "temp", "0 always takes the likeliest token"),
        ("--top-k", "top_k", "0 is off"),
        ("--top-p", "top_p", "1 is off"),
        ("--min-p", "min_p", "0 is off"),
        ("--repeat-last-n", "penalty_last_n", "the tokens that penalties look at; -1 is all"),
        ("--repeat-penalty", "penalty_repeat", "1 is off"),
        ("--presence-penalty", "penalty_present", "0 is off"),
        ("--frequency-penalty", "penalty_freq", "0 is off"),
    ):
        default = getattr(usual, name)
        group.add_argument(
            *flags.split(), dest=name, type=type(default), metavar="N", help=f"{meaning} (default: {default})"
        )
    group.add_argument("--ignore-eos", action="store_true", help="never choose a token that ends the reply")


def make_parser() -> Parser:
    parser = Parser("llama-cli", "Chat with a model, or let it complete a text.")
    add_model_flags(parser.add_argument_group("model"))
    _add_prompt_flags(parser.add_argument_group("prompt and reply"))
    _add_sampling_flags(parser.add_argument_group("sampling", "A model's file may set other defaults."))
    add_context_flags(parser.add_argument_group("context"), 0, "tokens of context (default: the model's)")
    return parser


def sampling_options(args: argparse.Namespace, metadata: Metadata) -> SamplingOptions:
    given = {field.name: getattr(args, field.name) for field in fields(SamplingOptions)}
    return replace(SamplingOptions().with_advice(metadata), **{k: v for k, v in given.items() if v is not None})
