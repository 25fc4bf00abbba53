"""The run folder's format, version 1: every key that is stored. keys.py has those that are hashed.

The keys are written out so that no Python name is part of the format. They are released: add, but never rename.
docs/formats.md describes them.
"""

import json
import math
from collections.abc import Mapping, Sequence
from enum import Enum
from numbers import Integral, Real
from os.path import commonprefix
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from acfg.evals.replies import lacks_rest, stopped_in_reasoning
from acfg.evals.revisions import WIDER_NEAR
from acfg.evals.tasks.options import Options
from acfg.evals.tasks.task import Item, Score, Task, digest
from acfg.method.builtin import BUILT_IN
from acfg.method.guidance import Guidance
from acfg.method.options import name_of, options_of, parameters

if TYPE_CHECKING:
    from acfg.method.cost import Cost
    from acfg.sampling.sequence import Denoising
    from acfg.scoring.scorer import Likelihood

Record = dict[str, Any]
FORMAT_VERSION = 1
GUIDANCE_KEYS = ("guidance", "scale", "rho", "scope", "measure", "interval", "final_scale")
FLOAT_OPTIONS = ("scale", "rho", "interval", "final_scale", "plausibility")  # 1 and 1.0 must hash alike
MAX_SHOWN = 200  # characters of a tensor; a larger option is stored by its type, and told apart by a digest
# Each is also the name of a field of `Options`.
SETTING_KEYS = (
    *("tasks", "data_dir", "include_path", "limit", "shots", "samples", "seed", "chat"),
    *("preset", "instructions", "sampler", "allow_unsafe_code"),
)
# These are too, and are stored only where they are set: a run that uses none has the settings that the release stored.
LATER_KEYS = (
    *("rows", "system", "metric", "seeds", "per_task"),
    *("tune", "tune_first", "tune_only", "tune_random", "held_out_puzzles"),
    *("tune_sampler", "per_guidance", "n", "judge"),
)


def to_json(value: Any, indent: int | None = None) -> str:
    # Tasks' scores and targets may be NumPy's, or anything else.
    return json.dumps(value, indent=indent, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def outline(answer: Record, ends: Sequence[str]) -> Record:
    """As much of a stored answer as it takes to tell whether it is still right. `ends` may end the model's turn."""
    if "text" not in answer:
        return {"tokens": answer["tokens"]}
    return {
        "predates_turn_ends": "stop_string" not in answer,
        "lacks_rest": lacks_rest(answer),
        "stopped_in_reasoning": stopped_in_reasoning(answer),
        "ends_inside": [end for end in ends if "whole_reply" not in answer and end in answer["text"]],
    }


def precedence(answer: Record) -> int:
    """Of the answers under one key, the highest counts: a reply that was written again, and then a whole one."""
    return 1 + answer["whole_reply"] if "whole_reply" in answer else 0


def item_unit(item: Item) -> str:
    """Equal for repeats of a question, whatever their case, spacing, shots or order of choices."""
    return _unit(
        _folded(item.question),
        [(request.prompt, request.answer) for request in item.requests],
        item.requests[0].kind == "rolling",
    )


def item_name(item: Item) -> str:
    target = json.loads(to_json(item.target))
    first_sample = item.requests[: len(item.requests) // item.samples]
    return _name(item.id, digest(item.question), target, [request.answer for request in first_sample])


def stored_name(record: Record) -> str:
    """Of a line of items.jsonl."""
    first_sample = record["outputs"][: len(record["outputs"]) // record.get("samples", 1)]
    candidates = [output.get("candidate") for output in first_sample]
    return _name(record["item"], record["question"], record["target"], candidates)


def _name(item: str, question: str, target: Any, candidates: list[str | None]) -> str:
    """An id alone could be another question in a run with other data."""
    return f"{item} {digest([question, target, [(each or '').strip() for each in candidates]])[:8]}"


def stored_unit(record: Record) -> str:
    """Of a line of items.jsonl. One from before they held `unit` has only a digest of its question's exact text."""
    if "unit" in record:
        return record["unit"]
    asked = [(output.get("prompt", record["prompt"]), output.get("candidate")) for output in record["outputs"]]
    return _unit(record["question"], asked, is_rolling=not {"text", "candidate"} & record["outputs"][0].keys())


def _unit(question: str, asked: list[tuple[Any, str | None]], is_rolling: bool) -> str:
    prompts = [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt, _ in asked]
    if len(set(prompts)) > 1:  # as in WinoGrande: the item's own lines are those from the first that differs
        start = commonprefix(prompts).rfind("\n") + 1  # noqa: RUF071 (not paths)
        parts = [prompt[start:] for prompt in prompts]
    else:
        parts = prompts if is_rolling else []
    parts += [candidate for _, candidate in asked if candidate]
    return digest([question, sorted(set(map(_folded, parts)))])[:16]


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


def guidance_record(guidance: Guidance | None) -> Record:
    """`source` and `fingerprint` are for identity.py to fill in."""
    options = {name: _stored_option(name, value) for name, value in options_of(guidance).items()}
    columns = {key: options.get(key) for key in GUIDANCE_KEYS} | {"guidance": name_of(guidance)}
    return columns | {"options": options, "source": None, "fingerprint": None}


class Opaque(str):
    """The name of an option that is no plain data, such as a function or a model."""


def _stored_option(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_stored_option(name, each) for each in value]
    if isinstance(value, Mapping):
        return {str(key): _stored_option(key, each) for key, each in value.items()}
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, Integral) and name not in FLOAT_OPTIONS:
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if hasattr(value, "tolist") and len(str(listed := value.tolist())) <= MAX_SHOWN:
        return _stored_option(name, listed)
    if isinstance(value, set | frozenset):
        return _stored_option(name, sorted(value, key=repr))
    if isinstance(value, PurePath | range | slice | Enum) or type(value).__name__ in ("dtype", "device"):
        return str(value)
    return Opaque(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))


def with_options(record: Record) -> Record:
    """A guidance's record, or a row that begins with one, from before they held `options`."""
    if "options" in record:
        return record
    defaults = parameters(BUILT_IN.get(record["guidance"]))
    return record | {"options": {name: record.get(name) for name in defaults}, "source": None, "fingerprint": None}


def settings_record(options: Options, guidances: list[Record], by_entry: dict[str, list[int]]) -> Record:
    """`by_entry` says which of the guidances each task runs under."""
    later = {key: getattr(options, key) for key in LATER_KEYS}
    if any(len(indices) < len(guidances) or indices != sorted(indices) for indices in by_entry.values()):
        later["guidances_of"] = by_entry
    always = {key: getattr(options, key) for key in SETTING_KEYS}
    return always | {key: value for key, value in later.items() if value} | {"guidances": guidances}


def read_settings(manifest: Record) -> Options:
    given = {key: value for key, value in manifest["settings"].items() if key in (*SETTING_KEYS, *LATER_KEYS)}
    has_recipes = "loading" in manifest  # the two came together
    return Options(**given, has_recipes=has_recipes, has_first_speeds=manifest["revision"] < WIDER_NEAR)


def guidances_of(manifest: Record, task: Task) -> list[Record]:
    settings = manifest["settings"]
    guidances = settings["guidances"]
    if not task.is_guided:
        guidances = [guidance_record(None)]
    elif "guidances_of" in settings:
        guidances = [guidances[i] for i in settings["guidances_of"][task.entry]]
    return [guidance for guidance in guidances if task.runs_under(guidance["guidance"])]


def upgraded(manifest: Record) -> Record:
    """A run.json or results.json, with the keys that have been added since it was written."""
    settings = manifest.get("settings", {})
    tables = {key: list(map(with_options, manifest[key])) for key in ("rows", "costs", "ungraded") if key in manifest}
    return (
        manifest | tables | {"settings": settings | {"guidances": [*map(with_options, settings.get("guidances", []))]}}
    )


def task_record(task: Task, cuts: dict[str, int]) -> Record:
    requests = [request for item in task.items for request in item.requests]
    later = {"sampler": task.variant, "metrics": task.metrics, "cuts": cuts, "grading": task.grading}
    return {
        "task": task.name,
        "kind": task.kind,
        "items": task.size,
        "shots": task.shots,
        "source": task.source,
        "settings": list({digest(request.settings): request.settings for request in requests}.values()),
        "prompts": digest([digest([request.prompt, request.answer]) for request in requests]),
    } | {key: value for key, value in later.items() if value}


def cuts_of(manifest: Record, task: Task) -> dict[str, int]:
    parts = [part for part in manifest["tasks"] if (part["task"], part.get("sampler", {})) == (task.name, task.variant)]
    return {item: count for part in parts for item, count in part.get("cuts", {}).items()}


def generation_record(
    sequence: "Denoising", whole_reply: bool, starts_in_reasoning: bool, follows_space: bool
) -> Record:
    result = sequence.result
    assert result
    following = sequence.answer_ids[len(result.ids) :][:1]
    return {
        "text": result.text,
        "finish_reason": result.finish_reason,
        "stop_string": result.finish_reason == "stop" and sequence.model.tokenizer.end_ids.isdisjoint(following),
        "tokens": len(result.ids),
        "whole_reply": whole_reply,
        **({"starts_in_reasoning": True} if starts_in_reasoning else {}),
        **({"follows_space": True} if follows_space else {}),
    } | cost_record(sequence.cost)


def likelihood_record(result: "Likelihood") -> Record:
    return {"value": result.value, "stderr": result.stderr, "tokens": result.tokens}


def cost_record(cost: "Cost") -> Record:
    return {"passes": cost.passes, "network_tokens": cost.tokens, "seconds": cost.seconds}


def item_record(item: Item, answers: list[Record], as_read: list[Record], scores: list[Score]) -> Record:
    prompt = item.requests[0].prompt
    outputs = [
        ({} if request.prompt == prompt else {"prompt": request.prompt})
        | ({} if request.answer is None else {"candidate": request.answer})
        | answer
        | ({} if read.get("text") == answer.get("text") else {"graded_text": read["text"]})
        for request, answer, read in zip(item.requests, answers, as_read, strict=True)
    ]
    return {
        "item": item.id,
        "level": item.level,
        "question": digest(item.question),
        "prompt": prompt,
        "target": item.target,
        "fields": item.fields,
        "outputs": outputs,
        "scores": [{"metric": s.metric, "value": s.value, "filter": s.filter, "unparsed": s.unparsed} for s in scores],
        "passes": sum(answer["passes"] for answer in answers),
        "seed": item.seed,
        "shortened": item.shortened,
    } | ({"samples": item.samples} if item.samples > 1 else {})
