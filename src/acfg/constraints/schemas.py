"""From a JSON schema to a regular expression.

outlines-core writes the expression, but it ignores some keywords and misreads others. So the schema is first rewritten
with only those that it gets right. Every other keyword is enforced here, or refused.
"""

import json
import re
from collections.abc import Iterator
from itertools import combinations
from secrets import token_hex
from typing import Any

import jsonschema
from outlines_core.json_schema import NUMBER, STRING, build_regex_from_schema
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from acfg.constraints.patterns import DECIMALS, DIGITS, Translation, either, literal, numbers

Schema = dict[str, Any]
DEPTH = 3  # levels of a value that the schema leaves open, and of a recursive schema
SLOT = token_hex(8)  # a text that no schema holds
MAX_LENGTH = 2000  # each character takes ten states, so a longer string is refused before it is compiled
DRAFTS = (jsonschema.Draft3Validator, jsonschema.Draft7Validator, jsonschema.Draft201909Validator)
KEYWORDS = {name for draft in (*DRAFTS, jsonschema.Draft202012Validator) for name in draft.VALIDATORS}
KEYWORDS |= {"then", "else"}  # any other name is a note, such as `description`, and restricts nothing
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
ENFORCED = {
    "object": ("properties", "required", "additionalProperties", "minProperties"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": BOUNDS,
}
DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
DATE = rf"([1-9]\d\d\d-({DAY})|({LEAP_YEAR})-02-29)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
HOST = r"([a-z\d]{1,}[.-]){0,5}[a-z\d]{1,}\.[a-z]{2,12}"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "email": r"([\w+-]{1,}\.){0,2}[\w+-]{1,}@" + HOST,
    "uri": "https?://" + HOST + r"(:\d{1,4})?(/([\w.~/?&=+:@,-]|%[\dA-F]{2}){0,})?(#[\w-]{1,})?",
    "uuid": r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}",
    "uuid4": r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}",
}
# Keywords with values that restrict nothing.
IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("format", "password"), ("format", "path")]


def schema_pattern(schema: Schema) -> str:
    if not _keywords_of(schema) and (inner := schema.get("schema") or schema.get("json_schema")):
        return schema_pattern(inner)  # it is wrapped as in OpenAI's response_format
    if schema.get("type") == "json_schema":
        return schema_pattern(schema.get("json_schema") or {"type": None})
    rewriter = _Rewriter(schema)
    if (plain := rewriter.rewrite(schema, ())) is None:
        raise ValueError(f"no value matches it within {DEPTH} levels, {DIGITS} digits and {DECIMALS} decimals")
    pattern = build_regex_from_schema(json.dumps(plain))
    # A model that continues plain text starts with a space.
    return r"[ \n]?" + either([re.sub(rf'"{SLOT}(\d+)"', lambda found: rewriter.slots[int(found[1])], pattern)])


class _Rewriter:
    """Each method returns a schema for outlines-core, or None if no value matches."""

    def __init__(self, root: Schema) -> None:
        draft = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
        if error := jsonschema.exceptions.best_match(draft(draft.META_SCHEMA).iter_errors(root)):
            raise ValueError(f"it is no valid schema at {error.json_path}: {error.message:.200}")
        if draft is jsonschema.Draft3Validator:
            raise ValueError("its $schema is draft 3, which is not enforced")
        if any("$id" in part and {"$defs", "definitions"} & part.keys() for part in _parts_of(root)):
            raise ValueError("the keyword $id is not enforced on a part that has its own definitions")
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        self.validator = draft(root, registry=Registry(), format_checker=checker)  # an empty registry fetches nothing
        self.resolver = Registry().resolver_with_root(Resource.from_contents(root, DRAFT202012))
        self.slots: list[str] = []

    def slot(self, patterns: list[str]) -> Schema | None:
        """A constant that holds the place of our own patterns, until outlines-core has written the rest."""
        self.slots.append(either(patterns))
        return {"const": f"{SLOT}{len(self.slots) - 1}"} if patterns else None

    def rewrite(self, schema: Any, refs: tuple[str, ...]) -> Schema | None:
        """`refs` are the references that led here."""
        if schema is False or any(refs.count(ref) > DEPTH for ref in refs):
            return None
        schema = _keywords_of(schema)
        if "prefixItems" in schema and "prefixItems" not in self.validator.VALIDATORS:
            raise ValueError("the keyword prefixItems is not in the draft that $schema names")
        if ref := schema.pop("$ref", None):
            return self.rewrite(_both(self._lookup(ref), schema, "$ref"), (*refs, ref))
        if "const" in schema or "enum" in schema:
            values = filter(self.validator.evolve(schema=schema).is_valid, schema.get("enum") or [schema.get("const")])
            return self.slot([literal(json.dumps(value, ensure_ascii=False)) for value in values])
        if parts := schema.pop("allOf", None):
            for part in parts:
                schema = _both(schema, part, "allOf")
            return self.rewrite(schema, refs)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = [_both(schema, branch, keyword) for branch in schema.pop(keyword)]
                branches = self._made_disjoint(branches) if keyword == "oneOf" else branches
                return _any_of([self.rewrite(branch, refs) for branch in branches])
        if refused := schema.keys() - {"type", *(name for names in ENFORCED.values() for name in names)}:
            raise ValueError(f"the keyword {min(refused)} is not enforced: remove it")
        if not schema:
            return self.slot(_any_value(DEPTH))
        kinds = _types_of(schema) or [kind for kind, names in ENFORCED.items() if schema.keys() & set(names)]
        methods = {"object": self._object, "array": self._array, "string": self._string}
        return _any_of([methods.get(kind, self._scalar)(schema | {"type": kind}, refs) for kind in kinds])

    def _member(self, schema: Any, refs: tuple[str, ...]) -> Schema | None:
        """The items of an array or a map. If they are open, their container is one of the levels."""
        if schema is False or _keywords_of(schema):
            return self.rewrite(schema, refs)
        return self.slot(_any_value(DEPTH - 1))

    def _lookup(self, ref: str) -> Any:
        try:
            return self.resolver.lookup(ref).contents
        except Unresolvable:
            raise ValueError(f"the $ref {ref!r:.80} is not in this schema, and none is fetched") from None

    def _resolved(self, schema: Any) -> Schema:
        own = _keywords_of(schema)
        return _keywords_of(_both(self._lookup(own.pop("$ref")), own, "$ref")) if "$ref" in own else own

    def _made_disjoint(self, branches: list[Any]) -> list[Any]:
        """A property that is a constant in every branch is always written, so that it tells them apart."""
        listed = [self._resolved(each).get("properties", {}) for each in branches]
        tags = [name for name in listed[0] if all("const" in self._resolved(each.get(name)) for each in listed)]
        branches = [_both(each, {"required": tags}, "oneOf") for each in branches] if tags else branches
        if not all(self._are_disjoint(*pair) for pair in combinations(branches, 2)):
            raise ValueError("oneOf is enforced only if its branches differ in type or in a constant")
        return branches

    def _are_disjoint(self, *pair: Any) -> bool:
        one, other = map(self._resolved, pair)
        kinds = [{"number" if kind == "integer" else kind for kind in _types_of(each)} for each in (one, other)]
        if all(kinds) and kinds[0].isdisjoint(kinds[1]):
            return True
        values = [[each["const"]] if "const" in each else each.get("enum") for each in (one, other)]
        if values[0] and values[1]:
            return not any(value in values[1] for value in values[0])
        required = set(one.get("required", ())) & set(other.get("required", ()))
        return kinds[0] == kinds[1] == {"object"} and any(
            self._are_disjoint(*(each.get("properties", {}).get(name, {}) for each in (one, other)))
            for name in required
        )

    def _object(self, schema: Schema, refs: tuple[str, ...]) -> Schema | None:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        if schema.get("minProperties", 0) > len(required):
            raise ValueError("the keyword minProperties is enforced only through `required`")
        listed = schema.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}
        found = {name: plain for name, each in listed.items() if (plain := self.rewrite(each, refs))}
        if not found.keys() >= set(required):
            return None
        if found:
            keys = {name: json.dumps(name, ensure_ascii=False)[1:-1] for name in found}  # it would not escape them
            properties = {keys[name]: plain for name, plain in found.items()}
            return {"type": "object", "properties": properties, "required": [keys[name] for name in required]}
        values = None if listed else self._member(others, refs)
        return {"type": "object", "additionalProperties": values} if values else self.slot([literal("{}")])

    def _array(self, schema: Schema, refs: tuple[str, ...]) -> Schema | None:
        items, low, high = schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems")
        if fixed := schema.get("prefixItems", items if isinstance(items, list) else None):
            if low > len(fixed) or (high is not None and high < len(fixed)):
                raise ValueError("with prefixItems, minItems and maxItems must allow exactly those items")
            found = [self.rewrite(each, refs) for each in fixed]
            return {"type": "array", "prefixItems": found} if all(found) else None
        plain = self._member(items, refs)
        if not plain or (high is not None and high < max(low, 1)):
            return None if low else self.slot([literal("[]")])
        return {"type": "array", "items": plain} | _counts(schema, "minItems", "maxItems")

    def _string(self, schema: Schema, _: object) -> Schema | None:
        counts, pattern = _counts(schema, "minLength", "maxLength"), schema.get("pattern")
        low, high = counts.get("minLength", 0), counts.get("maxLength")
        if name := schema.get("format"):
            if name not in FORMATS or pattern:
                known = ", ".join(FORMATS)
                raise ValueError(f"format {name!r:.80} is not enforced. Without a pattern, these are: {known}")
            pattern = f"^(?:{FORMATS[name]})$"
            if high is not None:  # give each part of an address a share of the length
                part = min(high // 10, 64) or 1
                pattern = pattern.replace("{1,}", f"{{1,{part}}}").replace("{0,}", f"{{0,{min(4 * part, high // 16)}}}")
        if high is not None and low > high:
            return None
        if not name and max(low, high or 0) > MAX_LENGTH:
            raise ValueError(f"a minLength or maxLength above {MAX_LENGTH:,} is too large to enforce")
        if pattern is None:
            return {"type": "string"} | counts
        return self.slot([f'"{Translation(pattern, True, low, high)}"'])

    def _scalar(self, schema: Schema, _: object) -> Schema | None:
        bounds = {name: schema[name] for name in BOUNDS if name in schema}
        if schema["type"] not in ("integer", "number") or not bounds:
            return {"type": schema["type"]}
        sides: list[Any] = []
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            # In draft 4, `exclusiveMinimum` is true or false, and qualifies `minimum`.
            side = [(bounds.get(inclusive), bounds.get(exclusive) is True), (bounds.get(exclusive), True)]
            sides.append([(value, is_open) for value, is_open in side if type(value) in (int, float)])
        return self.slot(numbers(sides[0], sides[1], DECIMALS if schema["type"] == "number" else 0))


def _parts_of(value: Any) -> Iterator[Schema]:
    for part in value if isinstance(value, list) else _entries(value).values():
        yield _entries(part)
        yield from _parts_of(part)


def _entries(schema: Any) -> Schema:
    return schema if isinstance(schema, dict) else {}


def _counts(schema: Schema, *names: str) -> dict[str, int]:
    return {name: int(schema[name]) for name in names if name in schema}  # outlines-core would ignore 2.0


def _keywords_of(schema: Any) -> Schema:
    """A copy of the schema with only what restricts a value."""
    return {name: value for name, value in _entries(schema).items() if name in KEYWORDS and (name, value) not in IDLE}


def _types_of(schema: Schema) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else kinds


def _both(one: Any, other: Any, keyword: str) -> Any:
    """One schema for the values that match both."""
    if one is False or other is False:
        return False
    one, other = _keywords_of(one), _keywords_of(other)
    merged = one | other
    if "required" in merged:
        merged["required"] = list(dict.fromkeys([*one.get("required", ()), *other.get("required", ())]))
    if "properties" in one and "properties" in other:
        own, added = one["properties"], other["properties"]
        merged["properties"] = own | {
            key: {"allOf": [own[key], added[key]]} if key in own else added[key] for key in added
        }
    shared = one.keys() & other.keys() - {"required", "properties"}
    clashes = {name for name in shared if json.dumps(one[name]) != json.dumps(other[name])}  # in Python, 1 == True
    for name, partner in (("additionalProperties", "properties"), ("items", "prefixItems")):  # each reads its partner
        if any(name in each and each.get(partner) != merged.get(partner) for each in (one, other)):
            clashes.add(name)
    if clashes:
        raise ValueError(f"{keyword} is not enforced where it joins schemas that differ in {min(clashes)}")
    return merged


def _any_of(choices: list[Schema | None]) -> Schema | None:
    found = [each for each in choices if each]
    return {"anyOf": found} if len(found) > 1 else next(iter(found), None)


def _any_value(depth: int) -> list[str]:
    """With the repeated item first, the automaton has half the states at each level that outlines-core's would have."""
    choices = [STRING, NUMBER, "true", "false", "null"]
    if depth:
        item = either(_any_value(depth - 1))
        member = f"{STRING}: ?{item}"
        choices += [rf"\[ ?(?:(?:{item}, ?)*{item} ?)?\]", rf"\{{ ?(?:(?:{member}, ?)*{member} ?)?\}}"]
    return choices
