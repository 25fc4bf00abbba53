"""The run folder's format, version 1: the JSON keys that are stored, and the fields that an answer's key hashes.

The names are written out, so that renaming Python code cannot change the format. Add names, but never change one.
docs/formats.md describes them.
"""

import json
import math
import re
from collections.abc import Mapping
from enum import Enum
from numbers import Integral, Real
from os.path import commonprefix
from pathlib import PurePath
from typing import Any

from acfg.evals.spec import Listed, Spec
from acfg.evals.tasks.task import Item, Request, Score, Task, digest
from acfg.method.guidance import Guidance
from acfg.method.options import name_of, options_of

Record = dict[str, Any]
FORMAT_VERSION = 1
GUIDANCE_KEYS = ("guidance", "scale", "rho", "scope", "measure", "interval", "final_scale")
FLOAT_OPTIONS = ("scale", "rho", "interval", "final_scale", "plausibility")  # so that 1 and 1.0 hash the same
MAX_OPTION_CHARACTERS = 200  # a longer tensor option is stored as its type's name and a digest
# Each is also the name of a field of `Spec`.
SETTING_KEYS = (
    *("tasks", "data_dir", "include_path", "limit", "shots", "samples", "seed", "chat"),
    *("preset", "instructions", "sampler", "allow_unsafe_code"),
)
# These are also fields of `Spec`. They were added after the first release, so they are stored only when set.
OPTIONAL_KEYS = (
    *("rows", "system", "metric", "seeds", "per_task"),
    *("tune", "tune_first", "tune_only", "tune_random", "held_out_puzzles"),
    *("tune_sampler", "per_guidance", "n", "judge", "methods"),
)


def to_json(value: Any, indent: int | None = None) -> str:
    # A task's scores and targets may be NumPy values, or of any other type.
    return json.dumps(value, indent=indent, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def item_unit(item: Item) -> str:
    """An id that all repeats of a question share, whatever their case, spacing, few-shot examples or choice order."""
    question = _normalize(item.question) + (f" #{item.repeat}" if item.repeat else "")
    pairs = [(request.prompt, request.answer) for request in item.requests]
    return _unit_digest(question, pairs, is_rolling=item.requests[0].kind == "rolling")


def item_name(item: Item) -> str:
    target = json.loads(to_json(item.target))
    first_sample = item.requests[: len(item.requests) // item.samples]
    return _format_name(item.id, digest(item.question), target, [request.answer for request in first_sample])


def stored_name(record: Record) -> str:
    """`item_name` for a line of items.jsonl."""
    first_sample = record["outputs"][: len(record["outputs"]) // record.get("samples", 1)]
    candidates = [output.get("candidate") for output in first_sample]
    return _format_name(record["item"], record["question"], record["target"], candidates)


def _format_name(item: str, question: str, target: Any, candidates: list[str | None]) -> str:
    """The item's id and a digest of its content, since the same id may be another question in other data."""
    return f"{item} {digest([question, target, [(each or '').strip() for each in candidates]])[:8]}"


def _unit_digest(question: str, pairs: list[tuple[Any, str | None]], is_rolling: bool) -> str:
    prompts = [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt, _ in pairs]
    if len(set(prompts)) > 1:  # as in WinoGrande: the item's text starts at the first line that differs
        start = commonprefix(prompts).rfind("\n") + 1  # noqa: RUF071 (not paths)
        parts = [prompt[start:] for prompt in prompts]
    else:
        parts = prompts if is_rolling else []
    parts += [candidate for _, candidate in pairs if candidate]
    return digest([question, sorted(set(map(_normalize, parts)))])[:16]


def _normalize(text: str) -> str:
    return " ".join(text.casefold().split())


def guidance_record(guidance: Guidance | None) -> Record:
    """The guidance as it is stored. identity.py fills in `source` and `fingerprint`."""
    options = {name: _stored_option(name, value) for name, value in options_of(guidance).items()}
    columns = {key: options.get(key) for key in GUIDANCE_KEYS} | {"guidance": name_of(guidance)}
    return columns | {"options": options, "source": None, "fingerprint": None}


class Opaque(str):
    """The stored name of an option's value that is not plain data, such as a function or a model."""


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
    if hasattr(value, "tolist") and len(str(listed := value.tolist())) <= MAX_OPTION_CHARACTERS:
        return _stored_option(name, listed)
    if isinstance(value, set | frozenset):
        return _stored_option(name, sorted(value, key=repr))
    if isinstance(value, PurePath | range | slice | Enum) or type(value).__name__ in ("dtype", "device"):
        return str(value)
    return Opaque(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))


def arm_id(record: Record) -> str:
    """`method` is the name that the user gave, if any. Other options are covered by `fingerprint`."""
    return digest([record.get(key) for key in ("task", "method", *GUIDANCE_KEYS, "source", "fingerprint", "sampler")])


def settings_record(spec: Spec) -> Record:
    """The spec as it is stored. It must come from `with_identities`, which lists the guidances of every task."""
    index_of = {id(listed): i for i, listed in enumerate(spec.guidances)}
    by_entry = {entry: [index_of[id(listed)] for listed in own] for entry, own in spec.guidances_of.items()}
    optional = {key: getattr(spec, key) for key in OPTIONAL_KEYS}
    if any(indices != list(index_of.values()) for indices in by_entry.values()):
        optional["guidances_of"] = by_entry
    guidances = [listed.record | ({"method": listed.method} if listed.method else {}) for listed in spec.guidances]
    always = {key: getattr(spec, key) for key in SETTING_KEYS}
    return always | {key: value for key, value in optional.items() if value} | {"guidances": guidances}


def read_spec(settings: Record) -> Spec:
    guidances = [Listed(None, record, record.get("method")) for record in settings["guidances"]]
    by_entry = {entry: [guidances[i] for i in indices] for entry, indices in settings.get("guidances_of", {}).items()}
    given = {key: value for key, value in settings.items() if key in (*SETTING_KEYS, *OPTIONAL_KEYS)}
    return Spec(**given, guidances=guidances, guidances_of=by_entry)


def task_record(task: Task, cuts: dict[str, int], length: int | None) -> Record:
    """`length` is the length of the answers, if the model's is shorter than the settings say."""
    requests = [request for item in task.items for request in item.requests]
    optional: Record = {"sampler": task.variant, "metrics": task.metrics, "cuts": cuts, "grading": task.grading}
    optional |= {"unused": list(task.unused), "length": length}
    return {
        "task": task.name,
        "kind": task.kind,
        "items": task.size,
        "shots": task.shots,
        "source": task.source,
        "settings": list({digest(request.settings): request.settings for request in requests}.values()),
        "prompts": digest([digest([request.prompt, request.answer]) for request in requests]),
    } | {key: value for key, value in optional.items() if value}


def item_record(item: Item, answers: list[Record], as_read: list[Record], scores: list[Score]) -> Record:
    prompt = item.requests[0].prompt
    outputs = [
        ({} if request.prompt == prompt else {"prompt": request.prompt})
        | ({} if request.answer is None else {"candidate": request.answer})
        | {name: value for name, value in answer.items() if name != "reads"}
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


# The engine's revisions. A bug fix raises the revision of the answers that it changes. Other answers stay valid.
# 2: different items get independent draws.
# 3: the `near` cache also looks back in the unconditional pass, and updates the confidences of those tokens. The named
#    speeds were retuned.
# 4: `smc` resamples by a reward as its authors do.
INDEPENDENT_DRAWS, WIDER_NEAR, SMC_REWARD = 2, 3, 4


def revision_of(settings: Record, is_guided: bool, family: str, block: int | None, latest: int = SMC_REWARD) -> int:
    """The revision of an answer with these settings on this model. `latest` is that of the version that wrote it."""
    if latest >= SMC_REWARD and re.match(r"smc\((?!every=0,).*\breward=", str(settings.get("sampler"))):
        return SMC_REWARD
    if settings.get("speed", "exact") != "exact":
        return WIDER_NEAR
    if settings.get("cache") != "near" or settings.get("lookback") == 0 or block:
        return INDEPENDENT_DRAWS
    has_longer_default = settings.get("lookback") is None and family == "ModernBERT"  # for its sliding window
    return WIDER_NEAR if is_guided or has_longer_default else INDEPENDENT_DRAWS


class Keys:
    """The keys of one guidance's answers. Each is a digest of all that the answer depends on, and must not change."""

    def __init__(self, manifest: Record, guidance: Record) -> None:
        self.revision, self.model, self.name = manifest["revision"], manifest["model"], guidance["guidance"]
        self.fields = {key: guidance.get(key) for key in GUIDANCE_KEYS} | {
            "guidance_source": guidance.get("source"),
            "guidance_fingerprint": guidance.get("fingerprint"),
            "model": self.model["fingerprint"],
            **{name: self.model.get(name) for name in ("dtype", "quantize", "chat_template_kwargs")},
        }

    def reads_row(self, request: Request) -> bool:
        """Whether the answer may depend on the item's row, which is then a part of its key."""
        if not request.row:
            return False
        is_users_code = bool(self.fields["guidance_source"]) or "@" in request.settings.get("sampler", "")
        return is_users_code or self.name == "context" or (self.name == "negative" and "negative_prompt" in request.row)

    def of(self, request: Request, revision: int | None = None) -> str:
        if (revision := revision or self.revision) > INDEPENDENT_DRAWS:
            model = self.model["family"], self.model.get("block")
            revision = revision_of(request.settings, self.name != "none", *model, revision)
        fields = self.fields | {
            # Revision 2 changed only likelihoods, so other requests keep their keys from revision 1.
            "revision": 1 if revision == INDEPENDENT_DRAWS and request.kind != "likelihood" else revision,
            "draws": request.draws if revision >= INDEPENDENT_DRAWS else None,
            "input_row": digest(to_json(request.row)) if self.reads_row(request) else None,
            "kind": request.kind,
            "prompt": request.prompt,
            "settings": request.settings,
            "answer": request.answer,
            "greedy": request.greedy,
            "sample": request.sample,
            "bos": request.bos,
        }
        # None is left out, so that adding a field does not change old keys.
        return digest({name: value for name, value in fields.items() if value is not None})


def stored_unit(item: Record) -> str:
    """Old lines of items.jsonl lack `unit`, and hold only a digest of the exact question."""
    if "unit" in item:
        return item["unit"]
    pairs = [(output.get("prompt", item["prompt"]), output.get("candidate")) for output in item["outputs"]]
    return _unit_digest(item["question"], pairs, is_rolling=not {"text", "candidate"} & item["outputs"][0].keys())
