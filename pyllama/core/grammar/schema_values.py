"""Strings and numbers in a JSON Schema, narrowed to what llguidance writes correctly."""

from typing import Any

from pyllama.core.grammar.schema_nodes import Node, listed, refuse

_LARGEST = 2**53 - 1  # llguidance holds numbers as doubles

_NATIVE_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NARROWER_FORMATS = {
    **{name: name for name in _NATIVE_FORMATS},
    **dict.fromkeys(("url", "uri-reference", "iri", "iri-reference"), "uri"),
    **dict.fromkeys(("idn-email", "name-email"), "email"),
    **{f"uuid{version}": "uuid" for version in range(1, 9)},
    "idn-hostname": "hostname",
    "ipvanyaddress": "ipv4",
}
_FREE_FORMATS = ("password", "binary", "path", "file-path", "directory-path")  # any string is one
_INTEGER_FORMATS = {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32)}
_INTEGER_FORMATS |= {f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)}

# llguidance's own formats let through the year 0, any February 29, and a 60th second in any minute.
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_REAL_DAY = ["^0{0,3}[1-9]", rf"^(\d{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"]
_FEW_DIGITS = r"^\D*(\d{1,9}\D+)*\d{0,9}$"  # in a row
_CAPITALS = "^[^tz]*$"  # RFC 3339 allows small letters, but many parsers do not
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_FORMAT_PATTERNS = {
    "date": _REAL_DAY,
    "date-time": [*_REAL_DAY, "^.{17}[0-5]", _FEW_DIGITS, _CAPITALS],
    "time": ["^.{6}[0-5]", _FEW_DIGITS, _CAPITALS],
    "duration": [_FEW_DIGITS],
    "byte": [_BASE64],
    "base64": [_BASE64],
    "base64url": [_BASE64.replace("+/", "_-")],
    **{f"uuid{version}": [f"^.{{14}}{version}.{{4}}[89ab]"] for version in range(1, 9)},
}


def narrow_values(node: Node, path: str) -> None:
    """Changes `node` in place."""
    types, format = listed(node.get("type", "string")), node.pop("format", None)
    for key in ("const", "enum"):
        if _has_huge_integer(node.get(key)):
            refuse(path, f"{key!r} holds a whole number beyond {_LARGEST}, which cannot be written exactly")
    for key, sign in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
        if node.get(key, 0) * sign > _LARGEST:
            refuse(path, f"{key!r} asks for a number beyond {_LARGEST}, which cannot be written exactly")
    if format is not None and "string" in types:
        _narrow_format(node, format, path)
    if "number" in types:
        _clamp(node, -_LARGEST, _LARGEST, add=False)
    elif "integer" in types:  # bounds also keep a model from writing digits for ever
        _clamp(node, *_INTEGER_FORMATS.get(format, (-_LARGEST, _LARGEST)), add=True)


def _narrow_format(node: Node, format: str, path: str) -> None:
    if format in _NARROWER_FORMATS:
        node["format"] = _NARROWER_FORMATS[format]
    elif format not in _FORMAT_PATTERNS and format not in _FREE_FORMATS:
        refuse(path, f"the 'format' {format!r:.80} cannot be enforced; give a 'pattern' in its place")
    for pattern in _FORMAT_PATTERNS.get(format, []):
        node.setdefault("allOf", []).append({"pattern": pattern})


def _clamp(node: Node, lowest: int, highest: int, add: bool) -> None:
    lowest, highest = max(lowest, -_LARGEST), min(highest, _LARGEST)
    for key, limit, sign in (("minimum", lowest, -1), ("maximum", highest, 1)):
        exclusive = f"exclusive{key.title()}"
        if node.get(exclusive, 0) * sign > _LARGEST:
            node.setdefault(key, node[exclusive])
            del node[exclusive]
        if node.get(key, 0) * sign > limit * sign or (add and key not in node):
            node[key] = limit


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _LARGEST
