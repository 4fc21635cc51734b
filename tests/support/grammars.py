"""Grammars that use all of GBNF, and ways to follow a constraint."""

from contextlib import suppress

import numpy as np

from pyllama.api.handles import unwrap
from pyllama.api.vocab import llama_vocab
from pyllama.core.grammar import Constraint, GrammarSampler
from pyllama.core.grammar.gbnf import Characters, TokenTerminal
from pyllama.core.grammar.lark_rules import Rules
from pyllama.core.grammar.matcher import Matcher
from pyllama.core.grammar.schema import json_rule, read_schema
from pyllama.core.sampling.candidates import Candidates
from pyllama.errors import GrammarError
from tests.support import engine, tiny

# Token 1 is <|im_start|> in both the tiny vocabulary and SmolLM2's.
GRAMMARS = {
    "sums": 'root ::= (sum "=" ws n "\\n")+\nsum ::= n ([-+] n)*\nn ::= [0-9]+ ws | "(" sum ")"\nws ::= [ \\n]*',
    "counts": 'root ::= "ab"{2} [x-z]{0,3} ("1" | "12"){ 2 , } "t"{0} "."{1,2}? "A"+*',
    "escapes": 'root ::= ("\\x41\\u00e9\\U0001F999" | "\\t\\r\\n\\\\\\"\\[\\]" | [\\]\\[^-] | [+-] | [--/] | [z-a0])+',
    "layout": '# a\r\nroot ::= # why\r\n  a-1 |\r\n 2 ( # b\n "#"\n | [#]\n )\ra-1 ::= "x"\n\n2 ::= "y"\n2 ::= "z"',
    "empty": 'root ::= "" a [] ( | "b") [^] () c\na ::= | "a"\nc ::= "c" |',
    "wide": 'root ::= ("🦙歪é" | [ぁ-ゟ]{2} | [α-ω] | [\\U0001F600-\\U0001F64F])+ "!"',
    "all but some": 'root ::= [^é\\u2028🦙]{2} "."',
    "anything": 'root ::= .{3} [^a-z\\n]+ "\\n"',
    "overlap": 'root ::= ("a" | "ab" | [a-c] "c" | [^b] "the")+ ([a-z]+ " "?)* "."',
    "counted words": 'root ::= ([a-z]{1,4} " "?){3,40} "é"',
    "nested": 'root ::= "[" (item ("," item)*)? "]"\nitem ::= root | "\'" ([a-c]+ | "1")* "\'" | xs\nxs ::= "x" xs?',
    "tokens": 'root ::= <|im_start|> <[70]>{1,2} "a" (<[71]> | <[72]> "b")+ <[1]>',
    "not tokens": 'root ::= <[1]> !<[1]>{1,3} <|im_start|> (!<[70]> "x" | !<[71]> "y")',
    "tokens or text": 'root ::= (!<[1]> "4" | [a-zA-Z ]+ "5" | <[70]> "6")+',
}
CALL = 'root ::= "<call>" [a-c]{1,3} "</call>"'
LAZY = [  # a grammar, its triggers, and the text that comes first
    (CALL, ["<call>"], [], "one <cal <call>"),
    (CALL, [r"[\s\S]*?(<call>)[\s\S]*"], [], "é\n<call>a"),
    (CALL, [r"^\s*(x)?(<call>)$", "never"], [], "  <call>"),
    (CALL, ["^<call>"], [], " <call>"),
    (CALL, [r"a.(<call>)", r"<call>$\n"], [], "a\r<call>\n"),
    ('root ::= "wo" [0-9]+', ["wo"], [], "one two"),
    ('root ::= "o" [0-9]+', ["tw(?=o)"], [], "t w o"),
    ('root ::= <[1]> "a"+', [], [1], "one<|im_start|>"),
    ('root ::= <|im_start|> "go" "a"+', [r"<\|im_start\|>go"], [], "one<|im_start|>go"),
    ('root ::= "<|im_start|>" "a"+', [], [1], "one<|im_start|>"),
]


def walks_of(grammars, seeds):
    return [{"grammar": grammar, "seed": seed} for grammar in grammars for seed in range(seeds)]


def lazy_walks(vocab):
    return [
        {"grammar": grammar, "seed": 0, "patterns": patterns, "triggers": ids, "first": vocab.tokenize(text, 0, 1)}
        for grammar, patterns, ids, text in LAZY
    ]


def vocab_of(path):
    return unwrap(engine.load_vocab(path), llama_vocab)


def allowed(sampler, vocab):
    candidates = Candidates.from_logits(np.zeros(len(vocab), np.float32))
    sampler.apply(candidates)
    return candidates.logit == 0


def matches(vocab, constraint, text):
    """Whether the whole of `text` is allowed, a byte at a time in the tiny vocabulary."""
    sampler = GrammarSampler(vocab, constraint)
    try:
        for token in [*tiny.byte_tokens(text.encode()), vocab.eos]:
            sampler.accept(token)
    except GrammarError:
        return False
    return True


def generous(vocab, schema, lenient=False, **options):
    """A matcher at the start of a schema's JSON, as a tool's arguments are written."""
    rules = Rules()
    start = json_rule(rules, read_schema(schema, lenient), generous=True, **options)
    return Matcher(Constraint.lark(rules.source(start)), vocab)


def takes(start, text):
    """Whether a matcher allows the whole of `text`, in the tiny vocabulary."""
    matcher = start.copy()
    return matcher.advance_by_text(text.encode()) and matcher.allows(start._vocab.eos)


def unfinished(data):
    """The bytes of a last character that has only begun. None if the text cannot be UTF-8."""
    for suffix in (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80"):
        with suppress(UnicodeDecodeError):
            last = (data + suffix).decode()[-1:].encode()
            return last[: -len(suffix)] if suffix else b""
    return None


def _is_documented(grammar, text, piece, is_ours):
    """The differences from llama.cpp that docs/grammars.md lists."""
    begun = unfinished(text + piece)
    if not is_ours:
        return not piece or b"\0" in piece or begun is None
    if any(isinstance(item, TokenTerminal) and item.negated for item in grammar):
        return begun != b""
    excluded = [r for item in grammar if isinstance(item, Characters) and item.negated for r in item.ranges]
    return bool(begun) and any(chr(code).encode().startswith(begun) for ends in excluded for code in ends)


def differences(vocab, walk, result):
    """Along a walk of llama.cpp's, the tokens that only one of us allows, but for the documented reasons."""
    constraint = Constraint.gbnf(walk["grammar"])
    if "patterns" in walk:
        constraint = constraint.lazy(walk["patterns"], walk.get("triggers", []))
    sampler, tokens, text, found = GrammarSampler(vocab, constraint), result["tokens"], b"", []
    items = [item for rule in constraint.grammar.rules for sequence in rule for item in sequence]
    for step, mask in enumerate(result["masks"]):
        ours, theirs = (
            allowed(sampler, vocab),
            np.unpackbits(np.frombuffer(bytes.fromhex(mask), np.uint8))[: len(vocab)],
        )
        for token in np.flatnonzero(ours != theirs).tolist():
            piece = vocab.piece(token, False)
            if not _is_documented(items, text, piece, ours[token]):
                found.append((text, token, piece, "ours" if ours[token] else "theirs"))
        if step < len(tokens):
            assert sampler.allows(tokens[step]), (text, tokens[step])
            sampler.accept(tokens[step])
            text += vocab.piece(tokens[step], False)
    return found
