"""JSON Schema as a term of llguidance's Lark."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pyllama.core.grammar.guidance import complaint, require_short
from pyllama.core.grammar.lark_rules import Rules
from pyllama.errors import GrammarError

if TYPE_CHECKING:
    from pyllama.core.grammar.schema_cases import Cases

Schema = str | Mapping[str, Any] | bool

MAX_DEPTH = 100  # of objects and arrays in the schema's text

_TOO_DEEP = f"the JSON Schema is nested more than {MAX_DEPTH} deep"


def lark_json(schema: Schema) -> str:
    """The term for a schema, which may be given as its text."""
    rules = Rules()
    source = rules.source(json_rule(rules, read_schema(schema)))
    if found := complaint(source):
        raise GrammarError(f"the JSON Schema cannot be used: {found[1]}")
    return f"%lark {{\n{source}\n}}"


def read_schema(schema: Schema, lenient: bool = False) -> "Cases":
    """Check a schema. What is malformed or cannot be enforced raises GrammarError, or is left out if `lenient`."""
    from pyllama.core.grammar.schema_cases import Cases  # slow to import, and every chat imports this module
    from pyllama.core.grammar.schema_loosen import loosen

    cases = Cases(load_schema(schema, lenient), lenient)
    if lenient:
        loosen(cases)
    return cases


def json_rule(rules: Rules, cases: "Cases", generous: bool = False, may_be_compact: bool = False) -> str:
    """Add the rules for a schema's JSON, and return the name of the first. The options are SchemaWriter's."""
    from pyllama.core.grammar.schema_writer import SchemaWriter

    writer = SchemaWriter(rules, cases, generous, may_be_compact)
    return writer.finish(writer.value(cases.root))


def load_schema(schema: Schema, lenient: bool = False) -> Any:
    """A copy that holds only JSON's own types. If `lenient`, an infinity or a NaN becomes null."""
    if isinstance(schema, str):
        require_short(schema, "the JSON Schema")
    try:
        document = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        text = json.dumps(document, allow_nan=lenient, ensure_ascii=False, separators=(",", ":"), default=_as_dict)
        require_short(text, "the JSON Schema")
        document = json.loads(text.encode(), parse_constant=lambda _: None)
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
