"""Inspects a tool's JSON schema, for the formats in which arguments are not JSON."""

from typing import Any

from kvcompact.messages import Json

JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_GENERAL_KEYWORDS = {"enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_KEYWORDS_BY_TYPE = {
    "string": {"pattern", "minLength", "maxLength", "format"},
    "array": {"items", "minItems", "maxItems", "prefixItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    },
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_KEYWORDS = _GENERAL_KEYWORDS.union(*_KEYWORDS_BY_TYPE.values())


def has_only_keywords(schema: Json, type_name: str, *keywords: str) -> bool:
    """Return whether `schema` has the type `type_name`, and restricts it with no keywords other than `keywords`."""
    restrictions = schema.keys() & (_GENERAL_KEYWORDS | _KEYWORDS_BY_TYPE.get(type_name, set()))
    return schema.get("type") == type_name and restrictions <= set(keywords)


def is_raw_string(schema: Json) -> bool:
    """Return whether a grammar can enforce `schema` on unquoted text. It requires other strings in JSON's syntax."""
    return has_only_keywords(schema, "string", "enum") or has_only_keywords(
        schema, "string", "pattern", "minLength", "maxLength"
    )


def list_alternatives(schema: Any, root: Json) -> list[Json]:
    """Expand references into `root`, unions and enumerations. Return schemas that each have at most one type."""
    alternatives: list[Json] = []
    visited_references = set()
    pending = [schema]
    while pending:
        if (schema := pending.pop()) is False:
            continue
        schema = schema if isinstance(schema, dict) else {}
        keywords = schema.keys() & _KEYWORDS
        match schema:
            case {"$ref": str(reference)} if len(keywords) == 1 and (target := _resolve_reference(reference, root)):
                if reference not in visited_references:
                    visited_references.add(reference)
                    pending.append(target)
            case {"anyOf": list(members)} if len(keywords) == 1 and "type" not in schema:
                pending += members
            case {"const": value} if len(keywords) == 1:
                pending.append({"enum": [value]})
            case {"enum": list(values)} if len(keywords) == 1:
                for value_type, type_name in JSON_TYPES.items():
                    if typed_values := [value for value in values if type(value) is value_type]:
                        alternatives.append({"type": type_name, "enum": typed_values})
            case {"type": list(type_names)}:
                alternatives += [schema | {"type": type_name} for type_name in type_names]
            case _:
                alternatives.append(schema)
    return alternatives


def get_object_schema(parameters: Json) -> Json:
    """Return the schema of a tool's arguments, with a top-level reference resolved."""
    alternatives = list_alternatives(parameters, parameters)
    return {"type": "object"} | (alternatives[0] if len(alternatives) == 1 else parameters)


def _resolve_reference(reference: str, root: Json) -> Any:
    document, *keys = reference.split("/")
    target: Any = root if document == "#" else None
    for key in keys:
        target = target.get(key) if isinstance(target, dict) else None
    return target
