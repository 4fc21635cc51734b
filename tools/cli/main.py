"""llama-cli and llama-completion: chat with a model, or let it complete a text."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pyllama.common.generation import Engine, GenerationParams
from pyllama.core.model import Model
from pyllama.errors import ArgumentError, ContextFullError, TemplateError
from pyllama.files import decode_text
from pyllama.progress import report
from pyllama.runtime.context import open_context
from pyllama.runtime.model import chat_template

from ..flags.adapters import apply_adapters
from ..flags.chat import given_reasoning, given_template, template_arguments
from ..flags.grammar import given_constraint
from ..flags.model import context_params, fit_context, load_model
from ..flags.mpi import run_model_tool
from ..flags.sampling import sampling_options
from ..flags.source import model_path
from ..flags.speculation import has_draft_model, speculation
from ..flags.text import argument_text, given_text, without_final_line_end
from ..flags.vision import load_projector, projector_bytes
from .completion import complete
from .flags import CHAT_ONLY, make_parser
from .line_input import LineInput
from .session import Session

if TYPE_CHECKING:
    from PIL.Image import Image

    from pyllama.common.prompt_cache import PromptCache

log = logging.getLogger("pyllama.cli")


def _input_is_waiting() -> bool:
    """Without taking any of it: in a shell's `while read` loop it belongs to the loop."""
    if sys.platform == "win32":
        return False
    import fcntl
    import termios

    try:
        return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _input(args: argparse.Namespace, text: str | None, chatting: bool) -> tuple[str | None, LineInput | None]:
    """The first text, and the keyboard if more will be typed."""
    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    if text is not None and not at_terminal and _input_is_waiting():
        log.warning("standard input is not read, because -p or -f gives the prompt")
    if text is None and not at_terminal and sys.stdin is not None:
        text = without_final_line_end(decode_text(sys.stdin.buffer.read(), "standard input")) or None
    if text is None and not at_terminal and chatting:
        raise ArgumentError("there is nothing to answer: give -p or -f, or text on standard input")
    goes_on = (chatting or args.interactive or args.interactive_first) and not (args.single_turn and text is not None)
    return text, LineInput(sys.stderr.isatty() and not args.simple_io) if at_terminal and goes_on else None


def _is_chat(args: argparse.Namespace, model: Model) -> bool:
    has_template = args.chat_template or args.chat_template_file or chat_template(model, None)
    chatting = bool(has_template) if args.conversation is None else args.conversation
    for name, meaning in CHAT_ONLY.items():
        if not chatting and getattr(args, name) is not None:
            raise ArgumentError(f"{meaning} needs chat (-cnv), but this run completes raw text")
    if (args.in_prefix or args.in_suffix) and (chatting or not (args.interactive or args.interactive_first)):
        raise ArgumentError("--in-prefix and --in-suffix need -no-cnv and -i")
    return chatting


def _generation_params(args: argparse.Namespace) -> GenerationParams:
    """Those that do not depend on the model, so that a bad flag is refused before it loads."""
    return GenerationParams(
        stops=[argument_text(stop, "-r", args.escape) for stop in args.reverse_prompt],
        constraint=given_constraint(args),
        reasoning_budget=args.reasoning_budget,
        max_tokens=args.predict,
        n_keep=args.keep if args.context_shift and args.predict != -2 else None,
        on_image=partial(report, "Encoding images"),
    )


def _with_diffusion(args: argparse.Namespace, model: Model, generation: GenerationParams) -> GenerationParams:
    if model.architecture.is_diffusion:
        from .diffusion import diffusion_params

        return replace(generation, diffusion=diffusion_params(args, model.vocab))
    for name, value in vars(args).items():
        if name.startswith("diffusion_") and value is not None:
            raise ArgumentError(f"--{name.replace('_', '-')} needs a diffusion model, not {model.architecture.name}")
    return generation


def _prompt_cache(args: argparse.Namespace, engine: Engine) -> "PromptCache | None":
    if args.prompt_cache is None:
        if args.prompt_cache_all or args.prompt_cache_ro:
            raise ArgumentError("--prompt-cache-all and --prompt-cache-ro need --prompt-cache")
        return None
    from pyllama.common.prompt_cache import PromptCache  # slow to import

    if args.prompt_cache_ro:
        return PromptCache(Path(args.prompt_cache), "nothing", engine)
    return PromptCache(Path(args.prompt_cache), "everything" if args.prompt_cache_all else "the first prompt", engine)


def _images(args: argparse.Namespace) -> "list[tuple[str, Image]]":
    if not args.image:
        return []
    from .images import given_images  # Pillow is slow to import

    return given_images(args.image)


def _may_get_images(args: argparse.Namespace) -> bool:
    """Without an image, a projector that was not named is loaded only if /image could be typed."""
    may_type = sys.stdin is not None and sys.stdin.isatty() and args.conversation is not False
    return bool(args.image or args.mmproj or may_type)


def _chat(session: Session, model: Model, system: str | None, text: str | None, images: list[str]) -> None:
    from pyllama.common.chat import ChatFormat, ChatRequest, Sight, choose_template  # Jinja is slow to import

    from .chat import Chat

    args = session.args
    given = given_template(args)
    request = ChatRequest(
        [{"role": "system", "content": system}] if system else [],
        arguments=template_arguments(args),
        reasoning=given_reasoning(args),
        parse_reasoning=args.reasoning_format != "none",
    )
    cache = session.engine.image_cache  # without a limit, since a context shift may yet drop the older images
    sight = Sight(cache.vision, sys.maxsize, cache=cache) if cache else None
    try:
        template = choose_template(model, given)
        format = ChatFormat(session.engine.vocab, template, args.special_in_messages, sight)
        Chat(session, format, request).run(text, images)
    except TemplateError as error:
        raise TemplateError(f"{error}. With -no-cnv the model can still complete text") from error


def _run(args: argparse.Namespace) -> None:
    text = given_text(args.prompt, args.file, ("-p", "-f"), args.escape)
    system = given_text(args.system_prompt, args.system_prompt_file, ("-sys", "-sysf"), args.escape)
    generation, params = _generation_params(args), context_params(args, args.ctx_size or 0)
    images, may_get_images = _images(args), _may_get_images(args)
    model = load_model(args, model_path(args), params, projector_bytes(args) if may_get_images else 0)
    fit_context(args, model, params, shared=has_draft_model(args))
    chatting, generation = _is_chat(args, model), _with_diffusion(args, model, generation)
    text, keyboard = _input(args, text, chatting)
    vision = load_projector(args, model) if may_get_images else None
    if images and not vision:
        raise ArgumentError("--image needs a vision projector, and this model has none: name its file with --mmproj")
    context = open_context(model, params)
    apply_adapters(args, context)
    engine = Engine(context, speculation(args, model, params), vision=vision)
    sampling = sampling_options(args, model.metadata)
    generation = replace(generation, sampling=sampling, shown=range(len(engine.vocab)) if args.special else ())
    parts = [engine.image_cache.scaled(url, decoded=image).parts for url, image in images] if engine.image_cache else []
    try:
        session = Session(args, engine, generation, _prompt_cache(args, engine), keyboard)
        if chatting:
            _chat(session, model, system, text, [url for url, _ in images])
        else:
            complete(session, text or "", parts)
    except ContextFullError as error:
        if args.ctx_size or params.n_ctx >= (trained := model.hparams.n_ctx_train):
            raise
        advice = f"-c can raise it to the model's {trained}, and -ctk q8_0 -ctv q8_0 nearly halves the cache"
        raise ContextFullError(f"{error}. That size was chosen to fit memory: {advice}") from error


def main(argv: Sequence[str] | None = None) -> int:
    return run_model_tool(make_parser("llama-cli", "Chat with a model, or let it complete a text."), argv, _run)


def completion_main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("llama-completion", "Let a model complete a text. This is llama-cli with -no-cnv.")
    parser.set_defaults(conversation=False)
    return run_model_tool(parser, argv, _run)
