"""JSON Schema as a term of llguidance's Lark."""

import json
from collections.abc import Mapping
from typing import Any

from pyllama.core.grammar.guidance import complaint, require_short
from pyllama.core.grammar.schema_nodes import Node, refuse
from pyllama.core.grammar.schema_rewrite import Rewriter
from pyllama.errors import GrammarError

Schema = str | Mapping[str, Any] | bool

MAX_DEPTH = 100  # of objects and arrays in the schema's text

_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_TOO_DEEP = f"the JSON Schema is nested more than {MAX_DEPTH} deep"


def lark_json(schema: Schema) -> str:
    """The `%json {...}` term for a schema, which may be given as its text."""
    rewriter = Rewriter(load_schema(schema))
    term = _term(rewriter.rewritten())
    if found := complaint(f"start: {term}"):
        for pattern, path in rewriter.patterns.items():
            rewriter.deadline.check()
            if blamed := complaint(f"start: {_term({'type': 'string', 'pattern': pattern})}"):
                refuse(path, f"the 'pattern' cannot be enforced: {_cause(blamed[1])}")
        raise GrammarError(f"the JSON Schema cannot be used: {_cause(found[1])}")
    return term


def load_schema(schema: Schema) -> Any:
    """A copy that holds only JSON's own types."""
    if isinstance(schema, str):
        require_short(schema, "the JSON Schema")
    try:
        document = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        text = json.dumps(document, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_as_dict)
        require_short(text, "the JSON Schema")
        document = json.loads(text.encode())
    except GrammarError:
        raise
    except RecursionError:
        raise GrammarError(_TOO_DEEP) from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the JSON Schema is not valid JSON: {error}") from None
    level = [document]
    for _ in range(MAX_DEPTH):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        level = [child for container in containers for child in container]
    if any(isinstance(each, dict | list) for each in level):
        raise GrammarError(_TOO_DEEP)
    return document


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.80}")
    return dict(value)


def _term(node: Node) -> str:
    return "%json " + json.dumps(node | {"x-guidance": _LAYOUT})


def _cause(message: str) -> str:
    cause = message.removeprefix("failed to compile JSON schema: ").replace("Unsatisfiable schema", "no value fits it")
    return cause.removesuffix(": anyOf is empty")
