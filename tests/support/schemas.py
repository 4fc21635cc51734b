"""JSON Schemas of the kinds that pydantic, zod and people write."""


def record(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def formatted(*names):
    return record(**{name: {"type": "string", "format": name} for name in names})


TEXT, WHOLE, NUMBER, FLAG, NULL = ({"type": name} for name in ("string", "integer", "number", "boolean", "null"))
SHORT = TEXT | {"maxLength": 12}
PETS = {
    "Cat": record(kind={"const": "cat", "title": "Kind", "type": "string"}, lives=WHOLE),
    "Dog": record(kind={"enum": ["dog", "puppy"], "type": "string"}, barks=FLAG),
}

SCHEMAS = {
    "any object": {},
    "any value": True,
    "person": record(name=TEXT | {"title": "Name"}, age=WHOLE | {"minimum": 0, "maximum": 130}) | {"title": "Person"},
    "optional": record(False, a=WHOLE | {"default": 3}, b=FLAG, c={"anyOf": [SHORT, NULL], "default": None}),
    "strict": record(steps=array(record(why=SHORT)), answer=NUMBER) | {"additionalProperties": False},
    "no parameters": {"type": "object", "properties": {}},
    "required but unlisted": {"properties": {"a": FLAG}, "required": ["b"]},
    "names like keywords": record(**{"not": FLAG, "$ref": WHOLE, "format": SHORT, 'é"\\/ 🦙': NULL}),
    "values like schemas": {"enum": [{"$ref": "#/x", "not": 1}, [1.5, None], "🦙\n", -2, True]},
    "constant": {"const": {"b": [1, 2], "a": "x"}},
    "several types": array({"type": ["integer", "null", "boolean"]}, minItems=2, maxItems=4),
    "lengths": TEXT | {"minLength": 3, "maxLength": 5},
    "anchored pattern": TEXT | {"pattern": r"^[A-Z]{2}-\d{3}(\.\w)?$"},
    "loose pattern": SHORT | {"pattern": "a/b"},
    "open range": NUMBER | {"exclusiveMinimum": -0.25, "exclusiveMaximum": 1.5},
    "narrow range": WHOLE | {"exclusiveMinimum": -12, "maximum": -9.5},
    "multiples": array(WHOLE | {"multipleOf": 7, "minimum": -100, "maximum": 1000}, maxItems=3),
    "machine ranges": record(
        a=WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1},
        b=NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1.7976931348623157e308},
        c=WHOLE | {"format": "int32"},
    ),
    "times": formatted("date", "date-time", "time", "duration"),
    "addresses": formatted("ipv4", "ipv6", "uuid", "uuid4", "email", "uri", "path"),
    "tuple": {"type": "array", "prefixItems": [WHOLE, SHORT, FLAG], "minItems": 3, "maxItems": 3},
    "tuple and rest": {"prefixItems": [FLAG], "items": NULL, "minItems": 1},
    "old tuple": {"$schema": "http://json-schema.org/draft-07/schema#", "items": [FLAG], "additionalItems": False},
    "matrix": array(array(NUMBER, minItems=2, maxItems=2), minItems=1, maxItems=2),
    "dictionary": {"type": "object", "additionalProperties": WHOLE, "propertyNames": TEXT, "minProperties": 1},
    "keys from an enum": {
        "$defs": {"K": {"enum": ["x", "y"]}},
        "additionalProperties": FLAG,
        "propertyNames": ref("K"),
    },
    "keys by pattern": {"type": "object", "propertyNames": {"pattern": "^[a-c]{2}$"}, "additionalProperties": NULL},
    "patterned properties": record(id=WHOLE) | {"patternProperties": {"^x_": FLAG}, "additionalProperties": False},
    "tree": {"$defs": {"Node": record(value=WHOLE, children=array(ref("Node"), maxItems=2))}} | ref("Node"),
    "typed reference": record(kids=array({"$ref": "#", "type": "object"}, maxItems=1)),
    "list": record(head=FLAG, tail={"anyOf": [NULL, {"$ref": "#"}]}),
    "old definitions": {"definitions": {"a/b": FLAG}} | record(x={"allOf": [{"$ref": "#/definitions/a~1b"}]}),
    "sibling reference": record(home=record(city=SHORT), work={"$ref": "#/properties/home", "description": "too"}),
    "tagged union": {"$defs": PETS} | array({"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {}}, maxItems=3),
    "union by property": {"oneOf": [record(x=WHOLE), record(y=WHOLE), array(FLAG)]},
    "union by range": {"type": "integer", "oneOf": [{"maximum": 0}, {"exclusiveMinimum": 0, "maximum": 5}]},
    "titled constants": {"oneOf": [{"const": f"c{at}", "title": "A code"} for at in range(300)]},
    "inheritance": {"$defs": PETS, "allOf": [ref("Cat"), record(owner=record(name=SHORT))]},
    "joint property": {"allOf": [record(p=record(a=FLAG)), record(p=record(b=FLAG))]},
    "either property": record(False, a=FLAG, b=FLAG) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "decimal": {"anyOf": [NUMBER, TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]},
    "zod optional": record(a={"anyOf": [{"not": {}}, FLAG]}, b=array(FLAG, uniqueItems=False), c={}),
}

_THREE = record(False, a=FLAG, b=FLAG, c=FLAG)
_DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
# For each keyword that is enforced. The first schema must allow more without it.
KEYWORDS = {
    "type": [{"type": ["integer", "null"], "minimum": 0}, NUMBER, TEXT, {"allOf": [NUMBER, WHOLE]}],
    "enum": [
        WHOLE | {"enum": [1, 12, "a", True]},
        {"enum": ["a", "abc", 0, 2, [1], [1, 2]], "maxLength": 2, "minimum": 1},
    ],
    "const": [record(a=FLAG) | {"const": {"a": True}}, {"const": "é\n\x7f", "maxLength": 3}, {"const": 1e-7}],
    "anyOf": [WHOLE | {"anyOf": [{"maximum": -1}, {"minimum": 100}]}, SCHEMAS["either property"]],
    "allOf": [TEXT | {"allOf": [{"pattern": "a"}, {"maxLength": 2}]}, SCHEMAS["inheritance"]],
    "oneOf": [SCHEMAS["union by range"], SCHEMAS["union by property"], SCHEMAS["tagged union"]],
    "$ref": [{"$defs": {"A": {"maximum": 3}}, "minimum": 1} | WHOLE | ref("A"), SCHEMAS["tree"]],
    "properties": [record(a=FLAG) | {"additionalProperties": True}, SCHEMAS["names like keywords"]],
    "required": [_THREE | {"required": ["b"]}, SCHEMAS["required but unlisted"]],
    "additionalProperties": [{"type": "object", "additionalProperties": FLAG}, _THREE | {"additionalProperties": NULL}],
    "patternProperties": [
        {"type": "object", "patternProperties": {"a": WHOLE, "^.?$": {"minimum": 5}}},
        record(ab=WHOLE) | {"patternProperties": {"^a": {"maximum": 0}}, "additionalProperties": NULL},
    ],
    "propertyNames": [{"type": "object", "propertyNames": {"maxLength": 1}}, SCHEMAS["keys from an enum"]],
    "minProperties": [_THREE | {"minProperties": 2}, _THREE | {"additionalProperties": NULL, "minProperties": 3}],
    "maxProperties": [_THREE | {"maxProperties": 2}, _THREE | {"additionalProperties": NULL, "maxProperties": 1}],
    "items": [array(FLAG), SCHEMAS["tuple and rest"], _DRAFT_7 | array([FLAG, NULL])],
    "prefixItems": [SCHEMAS["tuple"], {"allOf": [{"prefixItems": [WHOLE, False]}, array({"minimum": 3})]}],
    "additionalItems": [_DRAFT_7 | array([FLAG], additionalItems=NULL), SCHEMAS["old tuple"]],
    "minItems": [array(FLAG, minItems=2), {"prefixItems": [FLAG, NULL], "minItems": 3}],
    "maxItems": [array(FLAG, maxItems=2), {"prefixItems": [FLAG, NULL], "maxItems": 1}, array(FLAG, maxItems=0)],
    "minLength": [TEXT | {"minLength": 3}, {"minLength": 3, "pattern": "^[^a]*$"}],
    "maxLength": [TEXT | {"maxLength": 2}, {"maxLength": 12, "format": "ipv4"}, {"maxLength": 2**53}],
    "pattern": [SCHEMAS["anchored pattern"], SCHEMAS["loose pattern"], {"pattern": r'(^"\S$)|(^\\\s$)'}],
    "format": [TEXT | {"format": "date"}, {"format": "email", "pattern": r"\.org$", "maxLength": 30}],
    "minimum": [NUMBER | {"minimum": 0.25}, WHOLE | {"minimum": -9.5}],
    "maximum": [NUMBER | {"maximum": -0.1}, WHOLE | {"maximum": 99.5}],
    "exclusiveMinimum": [
        NUMBER | {"exclusiveMinimum": 0, "minimum": 0, "maximum": 0.5},
        WHOLE | {"exclusiveMinimum": -1},
    ],
    "exclusiveMaximum": [
        NUMBER | {"exclusiveMaximum": 1, "minimum": 0, "maximum": 1},
        NUMBER | {"exclusiveMaximum": 0},
    ],
    "multipleOf": [WHOLE | {"multipleOf": 7}, NUMBER | {"multipleOf": 0.25}, NUMBER | {"multipleOf": 1.5}],
}
