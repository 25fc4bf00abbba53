"""Measures what a JSON schema costs: on ModernBERT-base, and for one step at LLaDA's vocabulary size."""

import argparse
import json
import time
from functools import partial
from random import Random
from statistics import median

import torch

import acfg
from acfg.constraints.automaton import Vocabulary, compile_automaton
from acfg.constraints.constraint import Constraint
from acfg.settings import MODEL
from benchmarks.meters import interleaved, ratio

VOCABULARY, LENGTH = 126_464, 256


def object_of(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties)}


TEXT, AGE = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 120}
FIVE_FIELDS = object_of(name=TEXT, age=AGE, city=TEXT, job=TEXT, married={"type": "boolean"})
ITEM = object_of(product=TEXT, count=AGE, price={"type": "number"}, tags={"type": "array", "items": TEXT})
NESTED = object_of(
    customer=FIVE_FIELDS | {"required": ["name"]},
    date={"type": "string", "format": "date"},
    items={"type": "array", "items": ITEM},
    status={"enum": ["open", "paid", "shipped"]},
)
PROMPT = "Maria is a married nurse of 34 who lives in Paris. As JSON, with name, age, city, job and married:"


def measure_generation(model: acfg.Model, rounds: int) -> None:
    write = partial(acfg.generate, model, PROMPT, length=40)
    runs = {"plain": partial(write, stop_at_eos=False), "schema": partial(write, json_schema=FIVE_FIELDS)}
    passes = {name: run()[0].passes for name, run in runs.items()}  # this also compiles the schema
    seconds = {name: [x / passes[name] for x in times] for name, times in interleaved(runs, rounds).items()}
    print(f"A step with five fields takes {ratio(seconds['schema'], seconds['plain'])} the time of a plain one.")


def large_vocabulary(model: acfg.Model, rng: Random) -> Vocabulary:
    """The model's tokens, and pairs of them until there are as many as LLaDA has."""
    pieces, _ = model.tokenizer.writable_pieces(len(model.tokenizer))
    common = [piece for piece in pieces[:10_000] if piece]
    pieces += [rng.choice(common) + rng.choice(common) for _ in range(VOCABULARY - len(pieces))]
    return Vocabulary(pieces, {}, list(model.tokenizer.end_ids))


def measure_step(model: acfg.Model) -> None:
    """Fill the positions in random order with random allowed tokens, and time what a step adds."""
    rng, device = Random(0), torch.device("cpu")
    vocabulary, started = large_vocabulary(model, rng), time.perf_counter()
    automaton = compile_automaton("json_schema", json.dumps(NESTED), vocabulary)
    constraint, ids = Constraint("json_schema", automaton, model.mask_id), [model.mask_id] * LENGTH
    sizes = (
        f"{automaton.states} states, {automaton.token_class.max() + 1} classes and {automaton.edges.shape[1]:,} edges"
    )
    print(f"The nested schema has {sizes}. It compiles in {time.perf_counter() - started:.1f} s.")
    host = []
    for position in rng.sample(range(LENGTH), LENGTH):
        started = time.perf_counter()
        classes = constraint.forbidden_classes(ids)
        seconds = time.perf_counter() - started
        allowed = (~constraint.forbidden_tokens(classes[position, None], device)[0]).nonzero()
        ids[position] = int(allowed[rng.randrange(len(allowed))])
        started = time.perf_counter()
        assert constraint.can_match(ids)
        host.append(1000 * (seconds + time.perf_counter() - started))
    print(f"The host's work for a step: median {median(host):.1f} ms, at most {max(host):.1f} ms.")
    logits = torch.zeros(LENGTH, VOCABULARY)
    (masking,) = interleaved(
        {"": lambda: logits.masked_fill_(constraint.forbidden_tokens(classes, device), 1)}, 5
    ).values()
    print(f"Masking all {LENGTH} rows of logits, which runs on the model's device: {1000 * median(masking):.0f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    modernbert = acfg.load(MODEL, device="cpu")
    measure_generation(modernbert, parser.parse_args().rounds)
    torch.set_num_threads(1)
    measure_step(modernbert)
