"""llama-server. HTTP is served from the start, on its own thread. The main one loads, and then runs the engine."""

import argparse
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pyllama.common.chat import ChatFormat
from pyllama.common.embedding import embed
from pyllama.common.generation import Engine, GenerationParams
from pyllama.core.grammar import Constraint, GrammarSampler
from pyllama.core.model import Model
from pyllama.core.pooling import Pooling
from pyllama.errors import ArgumentError, TemplateError
from pyllama.files import read_text, remove_stale_partials
from pyllama.runtime.context import open_context

from ..console import note
from ..flags.adapters import apply_adapters
from ..flags.chat import given_reasoning, given_template, template_arguments
from ..flags.grammar import given_constraint
from ..flags.model import POOLINGS, context_params, fit_context, load_model
from ..flags.mpi import run_model_tool
from ..flags.sampling import sampling_options
from ..flags.source import model_path
from ..flags.speculation import has_draft_model, speculation
from ..flags.text import argument_text
from ..flags.vision import load_projector, projector_bytes
from .app import make_app
from .endpoint import ServerState
from .flags import DEFAULT_SLOTS, check_variables, make_parser, unused_variables
from .guards import host_name, is_loopback
from .listener import is_socket_path, serving
from .logs import warn_only_once
from .service import Service
from .settings import Access, ChatDefaults, EmbeddingDefaults, Settings
from .worker import Worker

log = logging.getLogger("pyllama.server")

_GC_THRESHOLDS = 2000, 3, 2000  # so that each collection searches few objects, and a full one is rare
_SWITCH_SECONDS = 0.001  # the longest that a busy thread keeps the GIL from the engine or the event loop


def _slot_count(args: argparse.Namespace) -> int:
    return int(args.parallel) if args.parallel > 0 else DEFAULT_SLOTS


def _keys_in(path: str) -> list[str]:
    lines = map(str.strip, read_text(path).splitlines())
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise ArgumentError(f"{path} holds no key")
    return keys


def _access(args: argparse.Namespace) -> Access:
    keys = [*args.api_key, *([] if args.api_key_file is None else _keys_in(args.api_key_file))]
    if not keys and not is_loopback(args.host) and not is_socket_path(args.host):
        log.warning("whoever can reach %s can use this server; --api-key prevents that", args.host)
    origins = tuple(origin.removesuffix("/").lower() for origin in args.cors_origins)
    names = tuple(filter(None, map(host_name, (args.host, *args.allowed_hosts, *origins))))
    max_requests = _slot_count(args) + args.queue_size
    return Access(args.host, tuple(keys), origins, names, args.max_body_size, max_requests, args.timeout, args.ui)


def _tls(args: argparse.Namespace) -> tuple[Path, Path] | None:
    if bool(args.ssl_cert_file) != bool(args.ssl_key_file):
        raise ArgumentError("give both --ssl-cert-file and --ssl-key-file, or neither")
    return (Path(args.ssl_cert_file), Path(args.ssl_key_file)) if args.ssl_cert_file else None


def _settings(args: argparse.Namespace, path: Path, model: Model) -> Settings:
    defaults = GenerationParams(
        sampling=sampling_options(args, model.metadata),
        constraint=given_constraint(args),
        max_tokens=args.predict,
        stops=tuple(argument_text(stop, "-r", escape=True) for stop in args.reverse_prompt),
        n_keep=args.keep if args.context_shift else None,
        shown=range(len(model.vocab)) if args.special else (),
        reuses_cache=args.cache_prompt,
        reasoning_budget=args.reasoning_budget,
    )
    chat = ChatDefaults(
        template=given_template(args),
        arguments=template_arguments(args),
        reasoning=given_reasoning(args),
        parse_reasoning=args.reasoning_format != "none",
        special_in_messages=args.special_in_messages,
        prefill=args.prefill_assistant,
    )
    is_embedder = not model.architecture.generates or model.architecture.pooling != Pooling.NONE or bool(model.dense)
    embedding = EmbeddingDefaults(
        is_embedder or args.embedding or bool(args.pooling), args.embd_normalize, args.truncate
    )
    names = tuple(args.alias or [args.hf_repo or Path(os.path.abspath(args.model)).name])
    folders = (None if given is None else Path(given).resolve() for given in (args.slot_save_path, args.media_path))
    return Settings(path, names, defaults, args.spm_infill, chat, embedding, args.metrics, args.slots, *folders)


def _load(args: argparse.Namespace) -> Service:
    params = replace(context_params(args, args.ctx_size or 0), n_seq_max=_slot_count(args))
    params.pooling_type = Pooling.RANK if args.rerank else POOLINGS.get(args.pooling, params.pooling_type)
    path = model_path(args)
    model = load_model(args, path, params, projector_bytes(args))
    fit_context(args, model, params, shared=has_draft_model(args) or args.embedding or args.rerank)
    vision = load_projector(args, model)
    settings, context = _settings(args, path, model), open_context(model, params)
    loras = [(name, lora) for (name, _), lora in zip(args.loras, apply_adapters(args, context), strict=True)]
    if args.lora_init_without_apply:
        context.adapt(replace(context.adapters, loras=()))
    engine = Engine(context, speculation(args, model, params), args.cont_batching, vision)
    return Service(Worker(engine), settings, loras)


def _warm_up(service: Service) -> None:
    """Compile the usual kernels, and build the tables whose making would hold the GIL, and so stall every request."""
    engine, tokens = service.engine, [0] * min(3, service.context.max_seq_len)
    service.vocab.tokenize("a zqxj", False, False)
    if service.model.architecture.generates:
        GrammarSampler(service.vocab, Constraint.regex("a")).allows(0)
        engine.run([(tokens, GenerationParams(max_tokens=4))])
        for slot in engine.slots.all:
            engine.slots.truncate(slot, 0)
    else:
        embed(service.context, [tokens])


def _check_defaults(service: Service) -> None:
    """Refuse now what would fail every request."""
    settings = service.settings
    service.sampling.chain(service.vocab)
    if service.model.architecture.generates:
        try:
            ChatFormat(service.vocab, service.template)
        except TemplateError as error:
            if settings.chat.template is not None:
                raise
            log.warning("chat will be refused, because %s", error)


def _on_signals(handler: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: handler())


def _run(args: argparse.Namespace) -> None:
    signals: list[bool] = []

    def leave() -> None:
        signals.append(True)
        sys.exit()

    _on_signals(leave)
    warn_only_once()
    check_variables()
    for name in unused_variables():
        log.warning("the variable %s is not used", name)
    if args.hints:
        log.info("some flags that tune llama.cpp's cache or threads have no effect here")
    for flag, folder in (("--slot-save-path", args.slot_save_path), ("--media-path", args.media_path)):
        if folder is not None and not os.path.isdir(folder):
            raise ArgumentError(f"{flag}: {folder} is not a folder")
    if args.slot_save_path:
        remove_stale_partials(Path(args.slot_save_path))
    state = ServerState(_access(args))
    with serving(make_app(state), args.host, args.port, _tls(args), args.timeout) as url:
        service = _load(args)
        _check_defaults(service)
        if args.warmup:
            _warm_up(service)
        gc.freeze()  # a collection that searched the vocabulary would stall every thread
        gc.set_threshold(*_GC_THRESHOLDS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        _on_signals(service.worker.stop)
        if signals:  # Python drops an exception that is raised in a finalizer, or in a callback from the compiler
            return
        state.service = service
        note(f"llama-server: {service.name} is loaded, and the server is listening on {url}")
        service.worker.run()


def main(argv: Sequence[str] | None = None) -> int:
    return run_model_tool(make_parser(), argv, _run)
