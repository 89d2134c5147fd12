"""Reads a JSON Schema. It is a client's, so any part of it may be malformed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
# The keywords that say what a value may be. Any other is a remark.
KEYWORDS = frozenset(
    {
        *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "pattern", "format"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "minContains", "maxContains"),
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    }
)
_MOST_OPENED = 64  # A union that is larger counts as any value.
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


@dataclass(frozen=True, eq=False)
class Schema:
    """A part of a schema, beside the whole, into which its references point."""

    node: Any
    root: Any

    def part(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    def get(self, keyword: str, kind: type) -> Any:
        """The keyword's value if it is of this kind, and otherwise an empty one."""
        value = self.node.get(keyword) if isinstance(self.node, dict) else None
        return value if isinstance(value, kind) else kind()

    @property
    def keywords(self) -> frozenset[str]:
        return KEYWORDS.intersection(self.node) if isinstance(self.node, dict) else frozenset()

    @property
    def required(self) -> list[str]:
        return [key for key in self.get("required", list) if isinstance(key, str)]

    @property
    def values(self) -> list[Any] | None:
        """All that it allows, if it lists them."""
        if "const" in self.keywords:
            return [self.node["const"]]
        return self.get("enum", list) or ([None] if self.get("type", str) == "null" else None)

    @property
    def types(self) -> frozenset[str]:
        """Those that a value may have. Every integer is a number too."""
        found = set[str]()
        for option in self.options:
            named = [t for t in [option.get("type", str), *option.get("type", list)] if t]
            found.update(map(str, named or map(type_of, option.values or ())))
            found.update(() if named or option.values else TYPES)
        return frozenset(found | ({"integer"} if "number" in found else set()))

    @cached_property
    def options(self) -> list["Schema"]:
        """A value fits one of these. References and unions that stand alone are opened."""
        found, waiting, seen = list[Schema](), [self.node], set[int]()
        while waiting:
            schema = self.part(waiting.pop())
            if schema.node is False or id(schema.node) in seen:
                continue
            seen.add(id(schema.node))
            if schema.keywords == {"$ref"}:
                waiting.append(schema.referred())
            elif schema.keywords in ({"anyOf"}, {"oneOf"}):
                waiting += reversed(schema.get("anyOf", list) + schema.get("oneOf", list))
            elif schema.keywords == {"allOf"} and len(schema.get("allOf", list)) == 1:
                waiting += schema.node["allOf"]
            else:
                found.append(schema)
            if len(seen) + len(waiting) > _MOST_OPENED:
                return [self]
        return found

    def member(self, key: str) -> "Schema":
        """What an object may hold under this key."""
        [only] = self.options if len(self.options) == 1 else [self.part(True)]
        if key in (listed := only.get("properties", dict)):
            return self.part(listed[key])
        others = only.keywords & {"additionalProperties", "patternProperties"}
        return self.part(others != {"additionalProperties"} or only.node["additionalProperties"])

    def referred(self) -> Any:
        """What its `$ref` points to. One that leads nowhere stays in the way of any use."""
        start, *steps = unquote(self.get("$ref", str)).split("/")
        node = self.root if start == "#" else None
        for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(step) if isinstance(node, dict) else None
        return {"allOf": [self.node, True]} if node is None else node

    def standalone(self) -> Any:
        """The part as a whole schema, with all that it refers to."""
        moved = _moved(self.node)
        if self.node is self.root or moved == self.node:
            return self.node
        return {**moved, "$defs": {"whole": _moved(self.root)}}


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("object" if isinstance(value, dict) else "array")


def _moved(node: Any) -> Any:
    """With its references as they are once the whole schema is `#/$defs/whole`."""
    if isinstance(node, list):
        return list(map(_moved, node))
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.partition("/")[0] == "#":
        moved["$ref"] = "#/$defs/whole" + reference[1:]
    return moved
