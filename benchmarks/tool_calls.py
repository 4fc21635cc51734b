"""Rewrites the table in docs/tool-calls.md of what a hundred tools cost: before the first decode, and in generation."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import include_api as api
from benchmarks import files, pages
from pyllama.api.context import core_context
from pyllama.backends.cpu.host import cpu_name
from pyllama.common.chat import ChatFormat, ChatRequest, choose_template
from pyllama.common.generation import Engine, GenerationParams
from pyllama.common.sampling import SamplingOptions
from pyllama.core.grammar.matcher import Matcher
from tests.support import chats
from tests.support.server import serving

N_CTX, MAX_TOKENS = 16384, 96
VERBS = ["list", "get", "create", "update", "delete", "search", "move", "share", "export", "archive"]
NOUNS = ["file", "issue", "event", "contact", "invoice", "note", "branch", "image", "order", "ticket"]
TEXT = {"type": "string"}
FIELDS: dict[str, Any] = {
    "query": TEXT,
    "title": TEXT | {"maxLength": 2000},
    "limit": {"type": "integer", "minimum": 1, "maximum": 100},
    "state": {"type": "string", "enum": ["open", "closed"]},
    "force": {"type": "boolean"},
    "labels": {"type": "array", "items": TEXT},
    "owner": {"type": "object", "properties": {"name": TEXT, "id": {"type": "integer"}}, "required": ["name"]},
}
TEMPLATES = {
    "SmolLM2's, with the Hermes prompt": None,
    "Tags": chats.TEMPLATES["qwen-xml"],
    "Literals": chats.INVENTED["own-quotes"],
}


def tool_set() -> list[Any]:
    rng, tools = random.Random(0), []
    for verb, noun in product(VERBS, NOUNS):
        keys = rng.sample(list(FIELDS), rng.randint(2, 4))
        tools.append(chats.tool(f"{verb}_{noun}", keys[:1], f"{verb} a {noun}", **{key: FIELDS[key] for key in keys}))
    return tools


def asked(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def before_decode(model: Path, template: str | None, args: argparse.Namespace) -> float:
    """Seconds of a repeated request for one token, as its client sees them, less the server's time in the model."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "template.jinja")).write_text(template or "", encoding="utf-8")
        flags = ["--chat-template-file", path] if template else []
        with serving("-m", model, "-c", N_CTX, "-t", args.threads, *flags) as server:
            server.http.timeout, tools, seconds = None, tool_set(), []
            for _ in range(args.rounds + 2):
                started = time.perf_counter()
                reply = server.post("/v1/chat/completions", messages=asked("Hello"), tools=tools, max_tokens=1)
                seconds.append(time.perf_counter() - started - reply["timings"]["prompt_ms"] / 1000)
    return statistics.median(seconds[2:])


class GrammarClock:
    """Sums the time in a matcher's methods."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0
        for name in ("allows", "allowed", "advance", "forced_tokens", "copy"):
            setattr(Matcher, name, self._timed(getattr(Matcher, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started, self._depth = time.perf_counter(), self._depth + 1
            try:
                return method(*arguments)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.perf_counter() - started

        return run


def grammar_share(engine: Engine, template: str, choice: str, clock: GrammarClock, rounds: int) -> float:
    """The prompt lists no tools, which would make each token slower and the share smaller."""
    chat, spent, whole = ChatFormat(engine.vocab, template), 0.0, 0.0
    prompt = chat.prepare(ChatRequest(asked("Hello"), tool_set(), choice))
    tokens = chat.prepare(ChatRequest(asked("Write a note about the sea, and file it."))).tokens
    for seed in range(rounds):
        job = engine.job(tokens, prompt.applied_to(GenerationParams(SamplingOptions(seed=seed), max_tokens=MAX_TOKENS)))
        clock.seconds, started = 0.0, time.perf_counter()
        engine.finish([job])
        spent, whole = spent + clock.seconds, whole + time.perf_counter() - started
    return spent / whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, nargs="*", help="other templates; the docs are then left alone")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    path = files.model("360M", "Q4_0")
    model = api.llama_model_load_from_file(path, api.llama_model_params())
    params = api.llama_context_params(n_ctx=1024, n_threads=args.threads, n_threads_batch=args.threads)
    engine, clock, rows = Engine(core_context(api.llama_init_from_model(model, params))), GrammarClock(), []
    own = choose_template(engine.context.model, None)
    for name, template in ({p.stem: p.read_text(encoding="utf-8") for p in args.templates} or TEMPLATES).items():
        shares = [grammar_share(engine, template or own, c, clock, args.rounds) for c in ("auto", "required")]
        rows.append([name, f"{1000 * before_decode(path, template, args):.0f}", *(f"{each:.1%}" for each in shares)])
        print(*rows[-1], sep="\t", flush=True)
    if not args.templates:
        headings = ["Template", "Before the first decode, ms", "Grammar's share, text", "Grammar's share, calls"]
        setting = f"SmolLM2-360M-Instruct Q4_0, {cpu_name()}, {args.threads} threads, {args.rounds} rounds."
        pages.replace_section("tool-calls.md", "speed", f"{setting}\n\n{pages.table(headings, rows)}")


if __name__ == "__main__":
    main()
