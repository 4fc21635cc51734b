"""A generous grammar takes every valid value, in any order and spelling that a model writes, and no invalid one."""

import json
import random
import re
from itertools import permutations, product

import pytest

from pyllama.core.grammar import Constraint
from pyllama.core.grammar.guidance import Terminal
from pyllama.core.grammar.json_escapes import escaped_regex
from pyllama.core.grammar.matcher import Matcher
from pyllama.errors import GrammarError
from tests.support import chats
from tests.support.grammars import generous, takes
from tests.support.schemas import FLAG, KEYWORDS, NULL, NUMBER, TEXT, WHOLE, array, record, ref
from tests.support.walks import faults, hints_of, random_document, walk

VOCAB = chats.vocab()


def of_names(names):
    return "{" + ", ".join(f'"{name}": null' for name in names) + "}"


@pytest.mark.parametrize("others", [{"additionalProperties": False}, {"additionalProperties": NULL}], ids=str)
@pytest.mark.parametrize("required", ["", "b", "abc"])
def test_just_the_valid_sets_of_properties_can_be_written_in_every_order(others, required):
    for low, high in product([0, 1, 2, 3], [0, 1, 2, 3, 4, None]):
        schema = record(False, a=NULL, b=NULL, c=NULL, never=False) | others | {"required": list(required)}
        schema |= {"minProperties": low} | ({} if high is None else {"maxProperties": high})
        if high is not None and high < max(low, len(required)):
            with pytest.raises(GrammarError, match="no value fits"):
                generous(VOCAB, schema)
            continue
        start = generous(VOCAB, schema, lenient=True)
        for names in [names for size in range(5) for names in permutations("abcxy", size)]:
            is_valid = set(required) <= set(names) and low <= len(names) <= (9 if high is None else high)
            is_valid &= bool(others["additionalProperties"]) or not set("xy") & set(names)
            assert takes(start, of_names(names)) == is_valid, (schema, names)
        assert not any(takes(start, of_names(names)) for names in ("bb", "aba", "abca", "bxb", ["b", "never"]))


def test_a_strict_minimum_is_not_met_by_giving_a_name_twice():
    start = generous(VOCAB, record(False, a=NULL, b=NULL) | {"additionalProperties": NULL, "minProperties": 2})
    assert [takes(start, of_names(names)) for names in ("xx", "xa", "xyb", "ba")] == [False, True, True, True]


@pytest.mark.parametrize(("size", "required"), [(64, 64), (64, 3), (65, 0), (65, 65), (200, 10), (200, 150)])
def test_a_large_object_takes_any_order(size, required):
    names, rng = [f"p{at}" for at in range(size)], random.Random(0)
    start = generous(VOCAB, record(False, **dict.fromkeys(names, NULL)) | {"required": names[size - required :]})
    for _ in range(3):
        assert takes(start, of_names(order := rng.sample(names, size)))
    for missing in {names[-1], names[size - required]} if required else ():
        assert not takes(start, of_names(name for name in order if name != missing))
    assert not takes(start, of_names([*order, names[(size - required) % size]]))


def test_thousands_of_unlisted_properties_can_be_written():
    start = generous(VOCAB, record(a=NULL) | {"additionalProperties": NULL})
    assert takes(start, of_names([*range(5000), "a", *range(5000, 10_000)]))


TREE = {"$defs": {"N": record(name=TEXT, size=NUMBER, kids=array(ref("N")), more={"type": "object"})}} | ref("N")
LEAF = {"size": 1.5e-7, "more": {"é/<": [[], {}]}, "kids": [], "name": 'é🦙/"\\\n\x01\x7f<'}


@pytest.mark.parametrize("style", [{}, {"separators": ",:"}, {"indent": 4}, {"indent": "\t"}, {"sort_keys": True}])
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_every_layout_is_taken_at_every_depth(style, ensure_ascii):
    value = {"more": {}, "kids": [LEAF | {"kids": [LEAF]}, LEAF], "name": "", "size": -2}
    text = json.dumps(value, ensure_ascii=ensure_ascii, **style)
    assert takes(generous(VOCAB, TREE), text)
    assert takes(generous(VOCAB, TREE), text.replace("\n", "\r\n").replace("/", r"\/").replace("<", r"\u003C"))


@pytest.mark.parametrize("space", [" ", "\n", "\t", "\r\n", "\n "])
def test_white_space_is_bounded(space):
    for head in ("{", '{"a"', '{"a":', '{"a":[', '{"a":[1', '{"a":[1,', '{"a":[]'):
        matcher = generous(VOCAB, record(a=array(WHOLE)))
        assert matcher.advance_by_text((head + space).encode())
        assert not matcher.advance_by_text(space.encode() * 20)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["é/🦙", "a.b"]}, [r'"\u00E9\/\ud83e\udd99"', '"é/🦙"', '"a.b"'], ['"axb"', r'"\U00e9/🦙"']),
        ({"enum": [1, 2.0, 0.001, 1500]}, ["1", "2", "2.00", "1e-3", "1e-03", "1500"], ["1.0", "1.5E+3", "1."]),
        (TEXT | {"maxLength": 1}, [r'"\ud83e\udd99"', r'"\u0061"', r'"\/"', '""'], [r'"\ud83e"', '"ab"', '"\n"']),
        ({"enum": [f"歪歪歪歪/{at}" for at in range(30_000)]}, ['"歪歪歪歪/7"', json.dumps("歪歪歪歪/7")], ['"歪/7"']),
        (TEXT | {"maxLength": 0}, ['""'], ['"a"']),
        ({"format": "uri"}, [r'"https:\/\/a.org\/?b\u0026c"'], [r'"https:\\a"']),
        ({"pattern": r"^.\S$", "maxLength": 2}, [r'"\u00e9\""', r'"\t\ud83e\udd99"'], [r'"\na"', r'"a\u2003"']),
        ({"pattern": "(?i)^a\n$"}, [r'"A\n"', r'"a\u000A"'], [r'"a\N"', '"a\n"']),
        (
            record(é=FLAG) | {"additionalProperties": WHOLE},
            [r'{"\u00e9": true, "\u00e8": 1}'],
            [r'{"é": true, "\u00e9": 1}'],
        ),
        (WHOLE, ["1", "-250", "9" * 20], ["1.0", "1e3", "1.5", "01"]),
        (WHOLE | {"minimum": 0}, [str(2**64 - 1)], ["1" * 21, "-1"]),
        (NUMBER | {"minimum": 0, "exclusiveMaximum": 1}, ["0.30000000000000004"], ["0." + "9" * 17, "1.0"]),
        (WHOLE | {"multipleOf": 5}, ["15"], ["15.0", "16"]),
        (NUMBER, ["0.00012345678901234567", "1e3", "-0.0"], ["1e999", ".5"]),
    ],
)
def test_spellings(schema, good, bad):
    start = generous(VOCAB, schema)
    assert [text for text in good + bad if takes(start, text)] == good


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_number_with_an_exponent_is_held_to_its_range(kind):
    bounds = [-1500, -1, -0.025, 0, 1e-5, 0.5, 1, 25, 1000]
    texts = [f"{s}{d}e{e}" for s in ("", "-") for d in ("1", "1.0", "1.5", "2.5", "2.51", "9.9") for e in range(-6, 5)]
    for low, high in [(low, high) for low, high in product(bounds, bounds) if high >= low + 1]:
        start = generous(VOCAB, {"type": kind, "minimum": low, "exclusiveMaximum": high})
        for text in texts:
            is_valid = low <= float(text) < high and kind == "number"
            assert takes(start, text) == is_valid, (low, high, text)


def test_whatever_a_model_writes_is_valid():
    rng, kept = random.Random(0), 0
    for schema in [
        *(each for some in KEYWORDS.values() for each in some),
        *(random_document(rng, 2) for _ in range(80)),
    ]:
        try:
            start = generous(VOCAB, schema)
        except GrammarError as error:
            assert "the JSON Schema cannot be used" in str(error)  # noqa: PT017 - random schemas may be empty
            with pytest.raises(GrammarError):
                Matcher(Constraint.json_schema(schema), VOCAB)
            continue
        for tokens in filter(None, (walk(VOCAB, start, rng, hints_of(schema)) for _ in range(3))):
            assert faults(text := VOCAB.detokenize(tokens, False, False).decode(), schema) == [], (schema, text)
            kept += 1
    assert kept > 250


def test_an_escaped_regex_matches_the_json_of_what_python_matches():
    rng, kept = random.Random(0), 0
    pieces = [
        "a",
        ".",
        "|",
        "(",
        "(?s:",
        "(?i:",
        ")",
        ")",
        "*",
        "?",
        "{2}",
        "[^a]",
        '["n]',
        r"\n",
        r"\\",
        '"',
        "é",
        r"\W",
    ]
    samples = ["".join(letters) for size in range(3) for letters in product('aAn\n"\\é', repeat=size)]
    for _ in range(300):
        pattern = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        try:
            theirs, ours = re.compile(pattern), Terminal(f"/{escaped_regex(pattern)}/")
        except re.error:
            continue
        kept += 1
        for text in samples:
            assert ours.matches(json.dumps(text, ensure_ascii=False)[1:-1]) == bool(theirs.fullmatch(text)), pattern
            assert not ours.matches(json.dumps(text)[1:-1]) or theirs.fullmatch(text), pattern
    assert kept > 50


def test_an_escape_never_stands_for_a_character_that_a_class_leaves_out():
    ours = Terminal("/" + escaped_regex(r"[^\s\ufeff]") + "/")
    for character in map(chr, [*range(0x80, 0x3100), *range(0xFE00, 0x10010)]):
        if character.isspace() or character == "\ufeff":
            assert not ours.matches(json.dumps(character)[1:-1])
    assert all(ours.matches(json.dumps(character)[1:-1]) for character in "é—…“あ歪한🦙\ufe0f")
