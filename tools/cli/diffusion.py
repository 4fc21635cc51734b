"""llama-cli's flags for diffusion models, which are those of llama.cpp's llama-diffusion-cli."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

from pyllama.common.generation.params import DiffusionParams, UnmaskingOrder
from pyllama.core.model import Model
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError

from ..console import note
from ..flags.parser import integer_from

_CLEAR_SCREEN = "\033[2J\033[H"


def add_diffusion_flags(group: argparse._ArgumentGroup) -> None:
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


def _show(vocab: Vocab, step: int, n_steps: int, tokens: list[int]) -> None:
    mask = vocab.roles.tokens["mask"]
    text = b"".join(b"_" if token == mask else vocab.piece(token, False) for token in tokens)
    note(f"{_CLEAR_SCREEN * sys.stderr.isatty()}Step {step} of {n_steps}\n{text.decode(errors='replace')}\n")


def diffusion_params(args: argparse.Namespace, model: Model) -> DiffusionParams:
    given = [name for name, value in vars(args).items() if name.startswith("diffusion_") and value is not None]
    if given and not model.architecture.is_diffusion:
        raise ArgumentError(f"--{given[0].replace('_', '-')} needs a diffusion model, not {model.architecture.name}")
    return DiffusionParams(
        length=max(args.predict, 0),
        steps=args.diffusion_steps or 0,
        block_length=args.diffusion_block_length or 0,
        eps=args.diffusion_eps or 0.0,
        order=UnmaskingOrder.CONFIDENCE if args.diffusion_algorithm is None else args.diffusion_algorithm,
        order_temp=args.diffusion_alg_temp or 0.0,
        cfg_scale=args.diffusion_cfg_scale or 0.0,
        on_step=partial(_show, model.vocab) if args.diffusion_visual else None,
    )
