"""Rewrites a JSON Schema into the keywords that llguidance enforces, and says what that loses."""

from collections.abc import Callable, Iterator
from itertools import combinations, permutations, product
from typing import Any

from specrouter.sampling import patterns
from specrouter.sampling.json_schema import Node, Schema

# Told each keyword that is left out, its place as a JSON pointer, and the cause.
Forgo = Callable[[str, str, str], None]

_HEX, _SEXTET = "[0-9a-f]", "[A-Za-z0-9+/]"
_ENFORCED_FORMATS = {
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
}
_ANY_TEXT_FORMATS = {"binary", "password", "path", "file-path", "directory-path"}
_NARROWER_FORMATS = {
    **dict.fromkeys(("url", "uri-reference", "iri", "iri-reference", "multi-host-uri"), "uri"),
    **{"idn-email": "email", "name-email": "email", "idn-hostname": "hostname", "guid": "uuid"},
}
_FORMAT_PATTERNS = {
    **{f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
       for n in (1, 3, 4, 5, 6, 7, 8)},
    **dict.fromkeys(("byte", "base64"), f"^({_SEXTET}{{4}})*({_SEXTET}{{2}}==|{_SEXTET}{{3}}=)?$"),
}  # fmt: skip
_BEYOND_GRAMMARS = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# They would swell the grammar, and llguidance takes the last two for a reason to unroll a cycle.
_REMARKS = ("title", "description", "default", "examples", "discriminator", "deprecated")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SET_MEMBERS = 4  # A set of so many values can be written in 65 ways, which are listed.
_COMPARISONS = 20_000  # Enough for a union of 200.


def make_enforceable(schema: Node, forgo: Forgo) -> None:
    """In place. Unless `forgo` is told otherwise, what fits the result fits the original."""
    rewriter = _Rewriter(forgo)
    for part, place in list(_parts(Schema(schema, schema), "#")):
        rewriter.rewrite(part, place)


def _parts(schema: Schema, place: str) -> Iterator[tuple[Schema, str]]:
    if not isinstance(schema.node, dict):
        return
    yield schema, place
    for keyword in ("properties", "patternProperties", "$defs", "definitions"):
        for key, node in schema.get(keyword, dict).items():
            yield from _parts(schema.part(node), f"{place}/{keyword}/{key}")
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems", "items"):
        for index, node in enumerate(schema.get(keyword, list)):
            yield from _parts(schema.part(node), f"{place}/{keyword}/{index}")
    for keyword in ("items", "additionalItems", "additionalProperties"):
        yield from _parts(schema.part(schema.node.get(keyword)), f"{place}/{keyword}")


class _Rewriter:
    def __init__(self, forgo: Forgo) -> None:
        self._forgo = forgo
        self._comparisons = _COMPARISONS

    def rewrite(self, schema: Schema, place: str) -> None:
        node = schema.node
        if node.get("not") in ({}, True):  # zod's way to say that nothing fits.
            del node["not"]
            _also(node, False)
        steps: dict[str, Callable[[Schema], str | None]] = {
            "pattern": _pattern,
            "format": _format,
            "oneOf": self._one_of,
            "uniqueItems": _unique_items,
            "propertyNames": _property_names,
            "minProperties": lambda schema: _property_count(schema, "minProperties"),
            "maxProperties": lambda schema: _property_count(schema, "maxProperties"),
        }
        for keyword, step in steps.items():
            if keyword in node and (cause := step(schema)):
                self._forgo(keyword, place, cause)
        for keyword in _BOUNDS:
            if abs(schema.get(keyword, float)) > 2**63:
                self._leave_out(node, keyword, place, "the bound is too large")
        for keyword in _BEYOND_GRAMMARS:
            self._leave_out(node, keyword, place, "a grammar cannot express it")
        for remark in _REMARKS:
            node.pop(remark, None)

    def _leave_out(self, node: Node, keyword: str, place: str, cause: str) -> None:
        if keyword in node:
            del node[keyword]
            self._forgo(keyword, place, cause)

    def _one_of(self, schema: Schema) -> str | None:
        """It is `anyOf` if no value fits two branches. A tag tells them apart once it is there."""
        if not (branches := [schema.part(node) for node in schema.get("oneOf", list)]):
            return None
        tag = schema.part(schema.get("discriminator", dict)).get("propertyName", str)
        for option in (option for branch in branches for option in branch.options):
            if tag in option.get("properties", dict) and tag not in option.required:
                option.node["required"] = [*option.required, tag]
        _add(schema.node, "anyOf", schema.node.pop("oneOf"))
        if all(self._are_apart(*pair, 3) for pair in combinations(branches, 2)):
            return None
        return "a value may fit more than one of its branches"

    def _are_apart(self, first: Schema, second: Schema, depth: int) -> bool:
        for one, other in product(first.options, second.options):
            self._comparisons -= 1
            if self._comparisons < 0:
                return False
            common = one.types & other.types
            if one.values and other.values:
                self._comparisons -= len(one.values) * len(other.values) // 100
                apart = not any(value in other.values for value in one.values)
            elif common == {"object"} and depth:
                keys = dict.fromkeys(one.required + other.required)
                apart = any(
                    self._are_apart(one.member(k), other.member(k), depth - 1) for k in keys
                )
            else:
                apart = not common
            if not apart:
                return False
        return True


def _pattern(schema: Schema) -> str | None:
    if not (pattern := schema.get("pattern", str)):
        return None
    rewritten = patterns.rewrite(pattern, schema.get("format", str))
    del schema.node["pattern"]
    for each in rewritten.patterns:
        _add(schema.node, "pattern", each)
    if rewritten.exact:
        return None
    return "it looks around or refers back, and only the rest of it holds"


def _format(schema: Schema) -> str | None:
    name, node = schema.get("format", str), schema.node
    if (name := _NARROWER_FORMATS.get(name, name)) in _ENFORCED_FORMATS:
        node["format"] = name
        return None
    del node["format"]
    if name in _FORMAT_PATTERNS:
        _add(node, "pattern", _FORMAT_PATTERNS[name])
    elif name == "ipvanyaddress":
        _add(node, "anyOf", [{"format": "ipv4"}, {"format": "ipv6"}])
    # zod writes a pattern beside each format of its own.
    elif "string" in schema.types and name not in _ANY_TEXT_FORMATS and "pattern" not in node:
        return f"{name[:40]!r} is not a format that is known here"
    return None


def _unique_items(schema: Schema) -> str | None:
    if not schema.node.pop("uniqueItems") or schema.node.get("maxItems") in (0, 1):
        return None
    members = _listed(schema.part(schema.node.get("items")))
    if not members or len(members) > _SET_MEMBERS or "prefixItems" in schema.keywords:
        return f"a grammar can keep only up to {_SET_MEMBERS} listed values from repeating"
    members = [value for index, value in enumerate(members) if value not in members[:index]]
    sets = [list(each) for n in range(len(members) + 1) for each in permutations(members, n)]
    _add(schema.node, "enum", sets + [None] * ("null" in schema.types))
    return None


def _property_names(schema: Schema) -> str | None:
    node = schema.node
    names = schema.part(node.pop("propertyNames"))
    if not names.options:
        return "it allows no key at all"
    name, *more = names.options
    if not more and name.keywords <= {"type"}:
        return None
    listed, held = _listed(names), node.get("additionalProperties", True)
    if "patternProperties" in node or (not listed and schema.get("properties", dict)):
        return "it cannot be combined with other rules for keys"
    if listed:
        keys = (key for key in listed if isinstance(key, str))
        node["properties"] = {key: schema.get("properties", dict).get(key, held) for key in keys}
    elif not more and (pattern := _key_pattern(name)):
        node["patternProperties"] = {pattern: held}
    else:
        return "keys can be held only to a list, a pattern or a length"
    node["additionalProperties"] = False
    return None


def _key_pattern(name: Schema) -> str | None:
    keywords = name.keywords - {"type"}
    if keywords <= {"minLength", "maxLength"}:
        return f"^.{{{name.get('minLength', int)},{name.get('maxLength', int) or ''}}}$"
    if keywords == {"format"} and name.get("format", str) == "uuid":
        return f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$"
    if "pattern" in keywords <= {"pattern", "format"}:
        rewritten = patterns.rewrite(name.get("pattern", str), "")
        return rewritten.patterns[0] if rewritten.exact and not rewritten.patterns[1:] else None
    return None


def _property_count(schema: Schema, keyword: str) -> str | None:
    """llguidance counts only unlisted keys, or one among the optional keys of a closed object."""
    beyond = schema.get(keyword, int) - len(schema.required)
    closed = schema.node.get("additionalProperties") is False
    if schema.get("properties", dict).keys() <= set(schema.required):
        return None
    if beyond == 1 and closed and "patternProperties" not in schema.keywords:
        return None
    del schema.node[keyword]
    return None if beyond <= 0 and keyword == "minProperties" else "optional keys cannot be counted"


def _listed(schema: Schema) -> list[Any]:
    """Every value that it allows, or none if they are not listed."""
    lists = [option.values for option in schema.options]
    return [] if None in lists else [value for values in lists for value in values or ()]


def _add(node: Node, keyword: str, value: Any) -> None:
    if keyword in node:
        _also(node, {keyword: value})
    else:
        node[keyword] = value


def _also(node: Node, other: Any) -> None:
    node["allOf"] = [*Schema(node, node).get("allOf", list), other]
