"""Extracts JSON from a text, and prints how sure the model was of each field."""

import json
import math
import re
from itertools import accumulate

import acfg

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["name", "age", "city"],
}
EXAMPLE = 'Tom, 25, lives in Rome.\n{"name": "Tom", "age": 25, "city": "Rome"}\n\n'
FIELD = re.compile(rb'"(\w+)" ?: ?("(?:[^"\\]|\\.)*"|[-\w.+]+)')  # in a flat object


def field_confidences(model, result):
    """For each field, its value and the product of the probabilities of the tokens that spell it."""
    pieces = [model.tokenizer.piece_bytes(token) for token in result.ids]
    stops = list(accumulate(map(len, pieces)))
    for field in FIELD.finditer(b"".join(pieces)):
        tokens = zip(pieces, stops, result.logprobs, strict=True)
        own = [logprob for piece, stop, logprob in tokens if stop > field.start(2) and stop - len(piece) < field.end(2)]
        yield field[1].decode(), json.loads(field[2]), math.exp(sum(own))


if __name__ == "__main__":
    model = acfg.load("answerdotai/ModernBERT-base")
    (result,) = acfg.generate(model, f"{EXAMPLE}Kevin, 36, moved to Berlin.\n", None, json_schema=SCHEMA, logprobs=True)
    for name, value, confidence in field_confidences(model, result):
        print(f"{name}: {value!r}, with probability {confidence:.2f}")
