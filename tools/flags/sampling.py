"""llama.cpp's sampling flags, and the options that they stand for."""

import argparse
import logging
import re
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from pyllama.common.sampling import SAMPLER_LETTERS, SamplingOptions, samplers_from_letters, samplers_from_names
from pyllama.errors import ArgumentError
from pyllama.ggml.gguf.metadata import Metadata

from .parser import integer_from
from .text import argument_text

log = logging.getLogger(__name__)

_NUMBERS = {
    "temp": ("--temp --temperature", "0 always takes the most likely token"),
    "top_k": ("--top-k", "0 is off"),
    "top_p": ("--top-p", "1 is off"),
    "min_p": ("--min-p", "0 is off"),
    "top_n_sigma": ("--top-nsigma --top-n-sigma", "standard deviations that a logit may be below the best; -1 is off"),
    "xtc_probability": ("--xtc-probability", "how often the top tokens are dropped; 0 is off"),
    "xtc_threshold": ("--xtc-threshold", "the probability from which they are; above 0.5 is off"),
    "typ_p": ("--typical --typical-p", "1 is off"),
    "penalty_last_n": ("--repeat-last-n", "the tokens that penalties look at; -1 is all"),
    "penalty_repeat": ("--repeat-penalty", "1 is off"),
    "penalty_present": ("--presence-penalty", "0 is off"),
    "penalty_freq": ("--frequency-penalty", "0 is off"),
    "dry_multiplier": ("--dry-multiplier", "DRY's penalty for extending a repeat; 0 is off"),
    "dry_base": ("--dry-base", "the factor by which it grows with each token"),
    "dry_allowed_length": ("--dry-allowed-length", "the longest repeat that it leaves alone"),
    "dry_penalty_last_n": ("--dry-penalty-last-n", "the tokens that it looks at; -1 is all"),
    "adaptive_target": ("--adaptive-target", "the probability that the sampler adaptive_p aims at; -1 is off"),
    "adaptive_decay": ("--adaptive-decay", "how slowly it adapts, from 0 to 0.99"),
    "dynatemp_range": ("--dynatemp-range", "how far entropy moves the temperature; 0 is off"),
    "dynatemp_exponent": ("--dynatemp-exp", "the power that the entropy is raised to"),
    "mirostat": ("--mirostat", "version 1 or 2, which replaces every sampler but --temp; 0 is off"),
    "mirostat_eta": ("--mirostat-lr", "its learning rate, eta"),
    "mirostat_tau": ("--mirostat-ent", "its target entropy, tau"),
}
_FLAGS = {name: flags.split()[0] for name, (flags, _) in _NUMBERS.items()} | {
    "samplers": "--samplers",
    "dry_sequence_breakers": "--dry-sequence-breaker",
}


def _checked(name: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
    """A flag's type, which refuses a bad value before any model is loaded."""

    def value(text: str) -> Any:
        try:
            SamplingOptions(**{name: read(text)})
        except ArgumentError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return read(text)

    value.__name__ = read.__name__  # which argparse shows for a ValueError
    return value


def _bias(text: str) -> dict[int, float]:
    match = re.fullmatch(r"\s*(\d+)\s*([+-])\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity)\s*", text.lower())
    if not match:
        raise ArgumentError(f"{text!r} is not a token id and a signed bias, such as 15043+1 or 15043-inf")
    return {int(match[1]): float(match[2] + match[3])}


def add_sampling_flags(group: argparse._ArgumentGroup) -> None:
    add, usual = group.add_argument, SamplingOptions()
    letters = {name: letter for letter, name in SAMPLER_LETTERS.items()}
    add(
        "--samplers",
        type=_checked("samplers", samplers_from_names),
        metavar="NAMES",
        help=f"the samplers in order; there are also infill and adaptive_p (default: {';'.join(usual.samplers)})",
    )
    add(
        "--sampler-seq",
        "--sampling-seq",
        dest="samplers",
        type=_checked("samplers", samplers_from_letters),
        metavar="LETTERS",
        help=f"the same, with a letter for each (default: {''.join(letters[name] for name in usual.samplers)})",
    )
    add("-s", "--seed", type=integer_from(-1, 2**32 - 1), metavar="N", help="(default: -1, at random)")
    for name, (flags, meaning) in _NUMBERS.items():
        default = getattr(usual, name)
        kind = _checked(name, type(default))
        add(*flags.split(), dest=name, type=kind, metavar="N", help=f"{meaning} (default: {default})")
    add(
        "--dry-sequence-breaker",
        dest="dry_sequence_breakers",
        action="append",
        metavar="TEXT",
        help='a repeat does not reach across TEXT; repeatable, or none (default: newline, :, " and *)',
    )
    add(
        "-l",
        "--logit-bias",
        type=_checked("logit_bias", _bias),
        action="append",
        metavar="ID+BIAS",
        help="add to a token's logit, as in 15043+1 or 15043-inf; repeatable",
    )
    add("--ignore-eos", action="store_true", help="never choose a token that ends the reply")
    add("-bs", "--backend-sampling", action="store_true", help="accepted, with no effect")


def _breakers(given: list[str], escape: bool) -> tuple[str, ...]:
    breakers: list[str] = []
    for text in given:
        breakers = [] if text == "none" else [*breakers, argument_text(text, "--dry-sequence-breaker", escape)]
    return tuple(breakers)


def _summed(biases: list[dict[int, float]]) -> dict[int, float]:
    total: dict[int, float] = {}
    for token, bias in (item for each in biases for item in each.items()):
        total[token] = total.get(token, 0.0) + bias
    return total


def sampling_options(args: argparse.Namespace, metadata: Metadata) -> SamplingOptions:
    """The flags come first, then the model's advice, then the defaults."""
    given = {f.name: value for f in fields(SamplingOptions) if (value := getattr(args, f.name, None)) is not None}
    if args.dry_sequence_breakers:
        given["dry_sequence_breakers"] = _breakers(args.dry_sequence_breakers, getattr(args, "escape", True))
    if args.logit_bias:
        given["logit_bias"] = _summed(args.logit_bias)
    options = replace(SamplingOptions().with_advice(metadata), **given)
    reason = "with mirostat" if options.mirostat else "unless --samplers or --mirostat chooses its sampler"
    for name in sorted(options.unused() & given.keys()):
        log.warning("%s has no effect %s", _FLAGS[name], reason)
    if args.backend_sampling:
        log.info("--backend-sampling has no effect here")
    return options
