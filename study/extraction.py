"""Does a JSON schema help ModernBERT to extract three fields from made-up documents? Prints the manual's table.

Usage: python study/extraction.py [tuning]. The prompt, the lengths and the rule for confidence were chosen on other
documents than those of the table.
"""

import json
import sys
from random import Random

import jsonschema

import acfg

NAMES = ["Anna", "David", "Maria", "Peter", "Sarah", "James", "Laura", "Kevin", "Emma", "Robert", "Priya", "Oksana"]
CITIES = ["Paris", "London", "Boston", "Berlin", "Tokyo", "Madrid", "Chicago", "Sydney", "Nairobi", "San Diego"]
FORMS = [
    "{name} is {age} years old and lives in {city}.",
    "{name}, {age}, moved from {other} to {city}.",
    "At {age}, {name} has a home in {city}.",
    "{city} is home to {name}, who turned {age} on May {day}.",
]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
}
EXAMPLE = 'Tom, 25, lives in Rome.\n{"name": "Tom", "age": 25, "city": "Rome"}\n\n'
LENGTHS = {"tight": 19, "generous": 28}  # with the example's spacing, an answer and its end token take 18 to 20
CHANGES = (True, False), (False, True)  # a document that is won, and one that is lost


def documents(count, seed):
    rng = Random(seed)
    for _ in range(count):
        city, other = rng.sample(CITIES, 2)
        person = {"name": rng.choice(NAMES), "age": rng.randint(18, 90), "city": city}
        text = rng.choice(FORMS).format(**person, other=other, day=rng.randint(1, 28))
        yield {"prompt": f"{EXAMPLE}{text}\n", "context": text, "answer": person}


def read(text):
    """The JSON at the start of the text, if it is valid. Without a constraint, any text may follow it."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
        jsonschema.validate(value, SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return None
    return value


def main(model, rows):
    constrained = {"json_schema": SCHEMA}
    ways = {
        "no constraint": (None, {}),
        "schema": (None, constrained),
        "schema, `context`": (acfg.Context(), constrained),
    }
    for size, length in LENGTHS.items():
        unconstrained = None
        for name, (guidance, options) in ways.items():
            results = acfg.generate(model, rows, guidance, length=length, **options)
            values = [read(result.text) for result in results]
            right = [value == row["answer"] for value, row in zip(values, rows, strict=True)]
            unconstrained = unconstrained or right
            won, lost = (sum(pair == kind for pair in zip(right, unconstrained, strict=True)) for kind in CHANGES)
            print(f"| {size} | {name} | {sum(map(bool, values))} | {sum(right)} | +{won}, -{lost} |", flush=True)


if __name__ == "__main__":
    chosen = documents(40, "tuning") if sys.argv[1:] == ["tuning"] else documents(100, "fresh")
    main(acfg.load("answerdotai/ModernBERT-base", dtype="bfloat16"), list(chosen))
