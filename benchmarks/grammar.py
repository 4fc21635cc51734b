"""Rewrites the table in docs/grammars.md of what a constraint costs in generation speed."""

import argparse
import json
import statistics
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import include_api as api
from benchmarks import files, pages
from pyllama.api.context import core_context
from pyllama.backends.cpu.host import cpu_name
from pyllama.common.generation import Engine, GenerationParams, Reply
from pyllama.common.sampling import SamplingOptions
from pyllama.core.grammar import Constraint

MAX_TOKENS = 160
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def record(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def several(items: object, count: int) -> dict[str, object]:
    return {"type": "array", "items": items, "minItems": count, "maxItems": count}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
PEOPLE = several(record(name=TEXT, age=WHOLE, hobbies=several(TEXT, 2)), 3)
EVENTS = several(record(day={"type": "string", "format": "date"}, level={"enum": ["low", "high"]}, code=WHOLE), 4)
LIST = r"""root ::= "[" item (", " item){11} "]"
item ::= "\"" [^"\\\n]{1,60} "\""
"""
CASES = {
    "JSON Schema, which the prompt describes": (
        f"Invent three people, as JSON that fits this schema: {json.dumps(PEOPLE)}",
        Constraint.json_schema(PEOPLE),
    ),
    "JSON Schema, mostly free text": (
        "Write a short story, as JSON with a title and a story.",
        Constraint.json_schema(record(title=TEXT, story=TEXT | {"minLength": 300})),
    ),
    "JSON Schema, unrelated to the prompt": ("Tell me about the sea.", Constraint.json_schema(EVENTS)),
    "GBNF": ("List twelve things to pack for a hike, as a JSON array of strings.", Constraint.gbnf(LIST)),
}


@dataclass
class Timings:
    """One entry for each round."""

    tokens: list[int] = field(default_factory=list)
    free: list[float] = field(default_factory=list)  # tokens a second
    bound: list[float] = field(default_factory=list)
    setup: list[float] = field(default_factory=list)  # seconds


def speed(reply: Reply) -> float:
    return (len(reply.tokens) - 1) / reply.decoding_seconds


def measure(engine: Engine, question: str, constraint: Constraint, rounds: int) -> Timings:
    """Each constrained reply is followed by a free one of as many tokens. The first round only warms up."""
    vocab, timings = engine.vocab, Timings()
    prompt = vocab.tokenize(CHAT.format(question), False, True)
    for seed in range(rounds + 1):
        options, started = SamplingOptions(seed=seed), time.perf_counter()
        job = engine.job(prompt, GenerationParams(options, constraint=constraint, max_tokens=MAX_TOKENS))
        setup = time.perf_counter() - started
        engine.finish([job])
        bound, endless = job.reply, replace(options, ignore_eos=True)
        (free,) = engine.run([(prompt, GenerationParams(endless, max_tokens=len(bound.tokens)))])
        if seed:
            timings.tokens.append(len(bound.tokens))
            timings.free.append(speed(free))
            timings.bound.append(speed(bound))
            timings.setup.append(setup)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", default="Q4_0")
    parser.add_argument("--model", type=Path, help="another file with ChatML's tokens; the docs are then left alone")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model = api.llama_model_load_from_file(args.model or files.model("360M", args.type), api.llama_model_params())
    params = api.llama_context_params(n_ctx=1024, n_threads=args.threads, n_threads_batch=args.threads)
    engine, rows = Engine(core_context(api.llama_init_from_model(model, params))), []
    for name, (question, constraint) in CASES.items():
        timings = measure(engine, question, constraint, args.rounds)
        cost = 1 - statistics.median(bound / free for bound, free in zip(timings.bound, timings.free, strict=True))
        medians = [f"{statistics.median(each):.0f}" for each in (timings.tokens, timings.free, timings.bound)]
        rows.append([name, *medians, f"{cost:.1%}", f"{1000 * statistics.median(timings.setup):.1f}"])
        print(*rows[-1], sep="\t", flush=True)
    if not args.model:
        headings = ["Constraint", "Tokens", "Free, tokens/s", "Constrained", "Cost", "Set-up, ms"]
        setting = f"SmolLM2-360M-Instruct {args.type}, {cpu_name()}, {args.threads} threads"
        text = f"{setting}, medians of {args.rounds} rounds.\n\n{pages.table(headings, rows)}"
        pages.replace_section("grammars.md", "speed", text)


if __name__ == "__main__":
    main()
