"""Random paths through a real grammar, random schemas to make grammars of, and `jsonschema` to judge the results."""

import base64
import ipaddress
import json
import math
import re
from datetime import date, datetime, time
from fractions import Fraction
from urllib.parse import urlsplit
from uuid import UUID

import jsonschema
import numpy as np

from pyllama.core.grammar.matcher import Matcher
from tests.support.schemas import FLAG, NULL, NUMBER, TEXT, WHOLE

_TASTES = [b"0.", b"9.", b"-0.", b"0123456789", b"1e", b"ab", b',"', b"\\u0", b"[{", b":.", b"29-", b" \n"]
_TRAPS = [r"\u0061", r"\ud83e\udd99", r"\ud83e", r"\u000a", r"\n", r"\/", r"\"", "🦙", "é", "\u2028", "\x85", "\x7f"]
_TRAPS += ["-0", "0.0", "0e0", "1e999", "9" * 17, "0" * 17, "true", "null", "None", "[1]", "[]", "{}", '"a"', "12"]
_TRAPS += ['"a": ', r'"\u0061": ', "02-29", "0000", ":60", "::", "%", ".."]
_CLOSERS = b'"]}@'


def walk(vocab, start: Matcher, rng, hints=(), closers=()):
    """The tokens of one whole text. It tries to spell out hints and traps, and to end more and more."""
    matcher, tokens, target = start.copy(), [], []
    pieces = [vocab.piece(token, True) for token in range(len(vocab))]
    taste, patience = rng.choice(_TASTES), rng.choice([2, 10, 30, 80])
    liked = np.array([len(piece) == 1 and piece in taste for piece in pieces])
    closing = np.array([len(piece) == 1 and piece in _CLOSERS for piece in pieces])
    closing[vocab.eos] = True
    plain = np.array([1.0 if piece.isascii() and piece.isalnum() else 0.2 for piece in pieces]) + 200 * liked
    while len(tokens) < 4000:
        allowed, is_late = matcher.allowed(), len(tokens) > patience  # a dead end raises
        if allowed.sum() > 1 and not (target and allowed[target[0]]):
            texts = closers if closers and is_late and rng.random() < 0.5 else rng.choice([_TRAPS, hints or _TRAPS])
            targets = [vocab.tokenize(rng.choice(texts), False, True) for _ in range(3 * (rng.random() < 0.4))]
            target = next((each for each in targets if each and allowed[each[0]]), [])
        if target and allowed[target[0]]:
            token = target.pop(0)
        else:
            weights = (plain if len(tokens) < 4 * patience + 50 else plain.clip(0, 1)) + closing * 3000 * is_late
            totals = np.cumsum(weights * allowed)
            token = int(np.searchsorted(totals, rng.random() * totals[-1], "right"))
        if token in vocab.roles.eog:
            return tokens
        assert matcher.advance(token)
        tokens.append(token)
    return None


def hints_of(schema):
    """A schema's names and values, and the numbers nearest to its numbers."""
    if isinstance(schema, dict):
        names = [f'"{name}": ' for name in schema.get("properties", ())]
        return names + [hint for each in schema.values() for hint in hints_of(each)]
    if isinstance(schema, list):
        return [hint for each in schema for hint in hints_of(each)]
    if isinstance(schema, bool | str) or schema is None:
        return [json.dumps(schema), str(schema)]
    near = [math.nextafter(schema, side) for side in (-math.inf, math.inf)]
    return [str(schema), f"{schema:.1f}", f"{schema:.20f}", *(f"{each:.17f}" for each in near)]


def _matches(pattern):
    return lambda text: re.fullmatch(pattern, text, re.ASCII)


def _is_hostname(text):
    return len(text) <= 253 and all(map(_matches(r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)"), text.split(".")))


def _is_email(text):
    local, domain = text.split("@")
    is_known = _is_hostname(domain[:253].rstrip(".-")) or ipaddress.IPv4Address(domain[1:-1])
    return is_known and all(map(_matches(r'[^\x00-\x20\x7f()<>\[\]:;\\,"]+'), local.split("."))) and local.isascii()


def _is_uri_reference(text):
    is_clear = urlsplit(text).scheme or not re.match("[^/?#]*:", text)  # RFC 3986, 4.2
    return is_clear and _matches(r"([\w.~:/?#\[\]@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*")(text)


def _fits(bits, low):
    return lambda number: not isinstance(number, int) or low <= number < low + 2**bits


STRING_CHECKS = {
    "date": lambda text: date.fromisoformat(text).isoformat() == text,
    "time": lambda text: time.fromisoformat(text).tzinfo,
    "date-time": lambda text: datetime.fromisoformat(text).tzinfo,
    "duration": _matches(r"P(?!$)(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(?!$)(\d+H)?(\d+M)?(\d+S)?)?)"),
    **dict.fromkeys(("email", "idn-email", "name-email"), _is_email),
    "hostname": _is_hostname,
    "idn-hostname": lambda text: _is_hostname(text) and text.encode().decode("idna"),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "ipvanyaddress": ipaddress.ip_address,
    **dict.fromkeys(("uri", "url", "iri"), lambda text: urlsplit(text).scheme and _is_uri_reference(text)),
    **dict.fromkeys(("uri-reference", "iri-reference"), _is_uri_reference),
    "uuid": lambda text: str(UUID(text)) == text.lower(),
    **{f"uuid{n}": lambda text, n=n: UUID(text).version == n for n in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), lambda text: base64.b64decode(text, validate=True) is not None),
    "base64url": lambda text: not {*text} & {*"+/"} and base64.b64decode(text, "-_", validate=True) is not None,
}
INTEGER_CHECKS = {f"int{bits}": _fits(bits, -(2 ** (bits - 1))) for bits in (8, 16, 32, 64)}
INTEGER_CHECKS |= {f"uint{bits}": _fits(bits, 0) for bits in (8, 16, 32, 64)}
FORMATS = jsonschema.FormatChecker(())  # jsonschema's own checks of most formats need other packages
for _name, _check in STRING_CHECKS.items():
    FORMATS.checks(_name, ValueError)(lambda value, check=_check: not isinstance(value, str) or bool(check(value)))
for _name, _check in INTEGER_CHECKS.items():
    FORMATS.checks(_name)(_check)


def _multiple_of(validator, step, value, _):
    """In decimals, as the standard asks. jsonschema divides doubles, by which 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and not any(
        exact % Fraction(str(step)) == 0 for exact in (Fraction(str(value)), Fraction(value))
    ):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def faults(text, schema):
    """What jsonschema finds wrong with a text."""
    value = json.loads(text)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # no infinity, and no half of a character
    kind = jsonschema.validators.extend(jsonschema.validators.validator_for(schema), {"multipleOf": _multiple_of})
    return [error.message for error in kind(schema, format_checker=FORMATS).iter_errors(value)]


_PATTERNS = ["^a", "b$", "a", "^[ab]{2}$", "(^a$)|(^b)", r"^\S+$", r"^\s", "^.$", "(^|b)a", "^(1|2$)", '["\n]', r"^\["]
_BOUNDS = [0, 0, 1, -1, 2, 12, 0.5, -0.25, 0.1, 1e-7, 99.99, 2**53, -1e20]
_VALUES = ["a", "ab", "", "12", "é\n", "true", 0, 1, 12, 1.5, True, None, [], [1], {}, {"a": 1}, {"a": "b", "c": [0]}]
_DEFINED = "#/$defs/d"


def random_schema(rng, depth, kind=None, may_refer=True):
    """Keywords that no grammar can enforce do not come up, though some of these combinations are refused."""

    def inner(kind=None):
        return random_schema(rng, depth - 1, kind, may_refer) if depth > 0 else rng.choice([{}, FLAG, WHOLE, TEXT])

    def some(**makers):
        return {key: make() for key, make in makers.items() if rng.random() < 0.35}

    def count():
        return rng.randint(0, 3)

    def bound():
        return rng.choice(_BOUNDS)

    kind = kind or rng.choice(["number", "string", "array", "object", "object", "constant"])
    if kind == "number":
        schema = rng.choice([NUMBER, WHOLE]) | some(minimum=bound, exclusiveMaximum=bound)
        schema |= rng.choice([some(exclusiveMinimum=bound, maximum=bound), {}])
        schema |= some(multipleOf=lambda: rng.choice([2, 3, 0.25, 0.1, 1.5, 10]))
    elif kind == "string":
        schema = TEXT | some(minLength=count, maxLength=lambda: count() + 1, pattern=lambda: rng.choice(_PATTERNS))
        schema |= {"format": rng.choice(["date", "ipv4", "byte"])} if rng.random() < 0.1 else {}
    elif kind == "array":
        schema = {"type": "array"} | some(items=inner, minItems=count, maxItems=count)
        schema |= some(prefixItems=lambda: [inner(), inner()])
    elif kind == "object":
        schema = {"type": "object", "properties": {name: inner() for name in rng.sample("abc", count())}} | some(
            required=lambda: rng.sample("abc", rng.randint(1, 2)),
            additionalProperties=lambda: rng.choice([False, True, inner()]),
            minProperties=lambda: rng.randint(1, 2),
            maxProperties=lambda: count() + 1,
        )
        if rng.random() < 0.4:
            schema |= some(
                patternProperties=lambda: {pattern: inner() for pattern in rng.sample(_PATTERNS, 2)},
                propertyNames=lambda: random_schema(rng, 0, rng.choice(["string", "constant"]), False),
            )
    else:
        schema = rng.choice([FLAG, NULL, {"const": rng.choice(_VALUES)}, *[{"enum": rng.sample(_VALUES, 6)}] * 2])
    schema, luck = dict(schema), rng.random()
    if "type" in schema and luck < 0.25:
        schema["type"] = list({schema["type"]: 0, rng.choice(["null", "string", "integer", "array"]): 0})
    elif luck < 0.35:
        schema.pop("type", None)
    if depth > 0 and (luck := rng.random()) < 0.45:
        key, same = rng.choice(["allOf", "anyOf", "anyOf", "oneOf"]), rng.choice([kind, kind, None])
        schema = (schema if luck < 0.25 else {}) | {key: [inner(same), inner(same)]}
    elif (luck := rng.random()) < 0.15:
        schema |= {"$ref": _DEFINED} if may_refer and luck < 0.08 else {"enum": rng.sample(_VALUES, 12)}
    return schema


def random_document(rng, depth, kind=None):
    """With a definition, which may refer to itself."""
    defined = random_schema(rng, 1, may_refer=False)
    if rng.random() < 0.3:
        defined = {"anyOf": [defined, {"type": "array", "items": {"$ref": _DEFINED}, "maxItems": 2}]}
    return random_schema(rng, depth, kind) | {"$defs": {"d": defined}}
