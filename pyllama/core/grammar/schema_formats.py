"""JSON Schema's `format`, as other keywords that say the same or ask for a little more."""

from pyllama.core.grammar.schema_nodes import Node

# RFC 3339, without the year 0, leap seconds or a small t and z, which many parsers refuse.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", r"\d{1,9}")

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_WORD = _HEX + "{1,4}"


def _words(most: int) -> str:
    return f"({_WORD}(:{_WORD}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join([f"{_WORD}(:{_WORD}){{7}}", *(f"{_words(left)}::{_words(7 - left)}" for left in range(8))])
_IPV6 = f"({_IPV6}|::([fF]{{4}}:)?{_IPV4})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])"


def _uri_text(more: str) -> str:
    """Any number of RFC 3986's unreserved characters, sub-delimiters, escapes and `more`."""
    return f"([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})*"


_AUTHORITY = rf"//({_uri_text(':')}@)?(\[{_IPV6}\]|{_uri_text('')})(:\d{{0,5}})?(/{_uri_text(':@/')})?"
_PATH = f"/?(([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}}){_uri_text(':@/')})?"  # never starts with two slashes
_QUERY = rf"(\?{_uri_text(':@/?')})?(#{_uri_text(':@/?')})?"  # and the fragment
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|{_PATH}){_QUERY}"
_FIRST_SEGMENT = f"([a-zA-Z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})+"  # a colon in it would end a scheme
_RELATIVE = f"({_AUTHORITY}|/({_FIRST_SEGMENT}{_uri_text(':@/')})?|{_FIRST_SEGMENT}(/{_uri_text(':@/')})?)?{_QUERY}"
_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"


def _uuid(version: object, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    **dict.fromkeys(("email", "idn-email", "name-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOSTNAME),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("uri", "url", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), f"{_URI}|{_RELATIVE}"),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64),
    "base64url": _BASE64.replace("+/", "_-"),
}

STRING_FORMATS: dict[str, Node] = {name: {"pattern": f"^({pattern})$"} for name, pattern in _PATTERNS.items()}
STRING_FORMATS |= {name: STRING_FORMATS[name] | {"maxLength": 253} for name in ("hostname", "idn-hostname")}
STRING_FORMATS["idn-hostname"]["allOf"] = [{"pattern": "^(-?[^-])*$"}]  # two hyphens would begin Punycode
STRING_FORMATS |= {name: {} for name in ("password", "binary", "path", "file-path", "directory-path")}
INTEGER_FORMATS: dict[str, Node] = {
    **{f"int{bits}": {"minimum": -(2 ** (bits - 1)), "maximum": 2 ** (bits - 1) - 1} for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": {"minimum": 0, "maximum": 2**bits - 1} for bits in (8, 16, 32, 64)},
}
