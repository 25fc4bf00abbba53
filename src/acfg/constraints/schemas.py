"""From a JSON schema to a regular expression.

outlines-core writes the expression, but it ignores some keywords and misreads others. So the schema is first rewritten
with only those that it gets right. Every other keyword is enforced here, or refused.
"""

import json
import re
from itertools import combinations
from secrets import token_hex
from typing import Any

import jsonschema
from outlines_core.json_schema import NUMBER, STRING, build_regex_from_schema
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from acfg.constraints.patterns import DECIMALS, Translation, either, literal, numbers, parse

Schema = dict[str, Any]
DEPTH = 3  # levels of a value that the schema leaves open, and of a recursive schema
SLOT = token_hex(8)  # a text that no schema holds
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
HOST = r"([a-z\d]+(-[a-z\d]+)*\.)+[a-z]{2,}"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{HOST}",
    "uri": rf"https?://{HOST}(:\d{{1,4}})?(/([\w.~/?&=+:@,-]|%[\dA-F]{{2}})*)?(#[\w-]*)?",
    "uuid": r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}",
}


def schema_pattern(schema: Schema) -> str:
    rewriter = _Rewriter(schema)
    if (plain := rewriter.rewrite(schema, ())) is None:
        raise ValueError(f"no value matches it, within {DEPTH} levels of recursion")
    pattern = build_regex_from_schema(json.dumps(plain))
    # A model that continues plain text starts with a space.
    return r"[ \n]?" + either([re.sub(rf'"{SLOT}(\d+)"', lambda found: rewriter.slots[int(found[1])], pattern)])


class _Rewriter:
    """Each method returns a schema for outlines-core, or None if no value matches."""

    def __init__(self, root: Schema) -> None:
        draft = jsonschema.validators.validator_for(root, jsonschema.Draft202012Validator)
        if error := jsonschema.exceptions.best_match(draft(draft.META_SCHEMA).iter_errors(root)):
            raise ValueError(f"it is no valid schema at {error.json_path}: {error.message:.200}")
        self.validator = draft(root, registry=Registry())  # an empty registry fetches nothing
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
                if keyword == "oneOf" and not all(self._are_disjoint(*pair) for pair in combinations(branches, 2)):
                    raise ValueError("oneOf is enforced only if its branches differ in type or in a required const")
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

    def _are_disjoint(self, *pair: Any) -> bool:
        one, other = (_keywords_of(self._lookup(x["$ref"]) if "$ref" in _keywords_of(x) else x) for x in pair)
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
        return {name: schema[name] for name in ("type", "minItems", "maxItems") if name in schema} | {"items": plain}

    def _string(self, schema: Schema, _: object) -> Schema | None:
        low, high, pattern = schema.get("minLength", 0), schema.get("maxLength"), schema.get("pattern")
        if name := schema.get("format"):
            if name not in FORMATS or pattern:
                raise ValueError(
                    f"format {name!r:.80} is not enforced. Without a pattern, these are: {', '.join(FORMATS)}"
                )
            pattern = f"^(?:{FORMATS[name]})$"
        if pattern is None:
            lengths = {name: schema[name] for name in ("minLength", "maxLength") if name in schema}
            return {"type": "string"} | lengths if high is None or low <= high else None
        shortest, longest = parse(pattern).getwidth()
        is_anchored = pattern.startswith("^") and pattern.endswith("$") and (name or "|" not in pattern)
        if low > shortest or (high is not None and (high < longest or not is_anchored)):
            raise ValueError(
                "minLength and maxLength are not enforced beside a pattern or format: put them in a pattern"
            )
        return self.slot([f'"{Translation(pattern, in_json=True)}"'])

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


def _keywords_of(schema: Any) -> Schema:
    """A copy of the schema with only what restricts a value."""
    entries = schema.items() if isinstance(schema, dict) else ()
    return {name: value for name, value in entries if name in KEYWORDS and (name, value) != ("uniqueItems", False)}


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
    clashes = {name for name in one.keys() & other.keys() if one[name] != other[name]} - {"required"}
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
