"""How llama-cli unmasks a diffusion model's reply, and shows each step."""

import argparse
import sys
from functools import partial

from pyllama.common.generation.params import DiffusionParams, UnmaskingOrder
from pyllama.core.tokenizer import Vocab

from ..console import note

_CLEAR_SCREEN = "\033[2J\033[H"


def _show(vocab: Vocab, step: int, n_steps: int, tokens: list[int]) -> None:
    mask = vocab.roles.tokens["mask"]
    text = b"".join(b"_" if token == mask else vocab.piece(token, False) for token in tokens)
    note(f"{_CLEAR_SCREEN * sys.stderr.isatty()}Step {step} of {n_steps}\n{text.decode(errors='replace')}\n")


def diffusion_params(args: argparse.Namespace, vocab: Vocab) -> DiffusionParams:
    return DiffusionParams(
        length=max(args.predict, 0),
        steps=args.diffusion_steps or 0,
        block_length=args.diffusion_block_length or 0,
        eps=args.diffusion_eps or 0.0,
        order=UnmaskingOrder.CONFIDENCE if args.diffusion_algorithm is None else args.diffusion_algorithm,
        order_temp=args.diffusion_alg_temp or 0.0,
        cfg_scale=args.diffusion_cfg_scale or 0.0,
        on_step=partial(_show, vocab) if args.diffusion_visual else None,
    )
