"""JSON Schema as a term of llguidance's Lark."""

import json
from collections.abc import Mapping
from typing import Any

from pyllama.core.grammar.guidance import complaint
from pyllama.errors import GrammarError

Schema = str | Mapping[str, Any] | bool

_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def lark_json(schema: Schema) -> str:
    """The `%json {...}` term for a schema, which may be given as its text."""
    try:
        document = json.loads(schema) if isinstance(schema, str) else schema
    except json.JSONDecodeError as error:
        raise GrammarError(f"the JSON Schema is not JSON: {error}") from None
    if not isinstance(document, Mapping) and document is not True:
        raise GrammarError("a JSON Schema must be an object, or true")
    term = "%json " + json.dumps({**({} if document is True else document), "x-guidance": _LAYOUT})
    if found := complaint(f"start: {term}"):
        raise GrammarError(f"the JSON Schema cannot be used: {found[1]}")
    return term
