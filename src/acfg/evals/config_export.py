"""Builds the config file that repeats a stored run."""

import json
from collections.abc import Iterator
from itertools import groupby, product
from typing import Any

import yaml

from acfg.evals.old_folders import config_notes, upgrade_manifest
from acfg.evals.records import Record, read_spec
from acfg.evals.spec import IN_MEMORY, OF_METHODS, PER_TASK, PRESETS, TUNING_FLAGS, Spec, without
from acfg.method.builtin import BUILT_IN
from acfg.method.guidance import CONTROLS
from acfg.method.options import OPTIONS, accepted, parameters
from acfg.util import group_by
from acfg.util.writing import visible

AS_STORED = ("data_dir", "include_path", *PER_TASK, "seed", "seeds", "tune", *TUNING_FLAGS)


class _Quoted(str):
    """A string that is written in quotes. A config's list of suffixes is read as a list only if each is quoted."""


yaml.SafeDumper.add_representer(_Quoted, lambda out, text: out.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def config_text(manifest: Record) -> str:
    """The config, keyed by the flags' Python names, with comments on what a config cannot express."""
    settings, model = upgrade_manifest(manifest)["settings"], manifest["model"]
    spec = read_spec(settings)
    loading = manifest.get("loading", {"model": {"model": model["name"]}, "classes": {}, "opaque": []})

    def with_samplers(layer: Record) -> Record:
        if isinstance(layer.get("suffix"), list):
            layer = layer | {"suffix": list(map(_Quoted, layer["suffix"]))}
        labels = layer.get("sampler", [])
        found = [loading["samplers"][label] for label in ([labels] if isinstance(labels, str) else labels)]
        return layer | ({"sampler": list(map(_sampler_entry, found))} if found else {})

    def listed(own: Spec) -> Record:
        by_method = group_by((each.record for each in own.guidances), lambda record: record.get("method"))
        samplers = {name: with_samplers(layer) for name, layer in own.per_guidance.items()}
        guidances = _guidance_entries(by_method.pop(None, []), loading["classes"], samplers)
        methods = {
            name: {"guidance": _guidance_entries(records, loading["classes"], {})}
            | with_samplers(own.methods.get(str(name), {}))
            for name, records in by_method.items()
        }
        return {"guidance": guidances} | ({"methods": methods} if methods else {})

    layers = {name: spec.per_task.get(name, {}) for name in (*spec.tasks, *spec.per_task)}
    per_task = {name: with_samplers(without(layer, OF_METHODS)) for name, layer in layers.items()}
    # A config gives a guidance or a method its sampler settings only where it lists it.
    is_shared = not spec.guidances_of and not any(each.keys() & OF_METHODS for each in layers.values())
    for name in () if is_shared else spec.entries():
        per_task[name] = per_task.get(name, {}) | listed(spec.for_task(name))
    config = {
        "model": model["name"],
        **loading["model"],
        "revision": model["commit"],
        **{name: model.get(name) for name in ("dtype", "adapter", "quantize", "chat_template_kwargs")},
        **{name: settings.get(name) for name in AS_STORED},
        "preset": None if spec.preset == "paper" else spec.preset,
        "chat": None if spec.chat == PRESETS[spec.preset].chat else spec.chat,
        "instruction": spec.instructions or None,
        "allow_unsafe_code": spec.allow_unsafe_code or None,
        **with_samplers(spec.sampler),
        **({name: value or None for name, value in listed(spec).items()} if is_shared else {}),
        "tasks": [{name: each} if each else name for name, each in per_task.items()],
    }
    notes = [*_notes(spec, loading, model["name"]), *config_notes(manifest)]
    comments = "".join(f"# {visible(' '.join(note.split()))}\n" for note in notes)
    config = {name: value for name, value in config.items() if value is not None}
    return comments + yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120)


def _notes(spec: Spec, loading: Record, model: str) -> Iterator[str]:
    yield from (f"The task {name} was rows in memory: save them to a file, and give its path." for name in spec.rows)
    yield from (f"The option {name} was a Python object: only its name is here." for name in loading["opaque"])
    for name in dict.fromkeys(each.record["guidance"] for each in spec.guidances):
        if name not in ("none", *BUILT_IN, *loading["classes"]):
            yield f"The class {name} cannot be imported: save it to a file, and write FILE.py:{name}."
    if "model" not in loading["model"]:
        yield f"The model {model} was not loaded from a checkpoint: save it, and give its path."
    for metric in (metric for metric in spec.values_of("metric") if IN_MEMORY in metric):
        yield f"The metric {metric} cannot be imported: save it to a file, and write FILE.py:function."
    for label, each in loading.get("samplers", {}).items():
        if each["name"] is None or each["opaque"]:
            yield f"The sampler {label} or one of its options cannot be imported: save it to a file."


def _sampler_entry(sampler: Record) -> Any:
    name = sampler["name"] or "FILE.py:function"
    # In a config a list means a sweep, so a value that is itself a list is wrapped in another.
    options = {key: [value] if isinstance(value, list) else value for key, value in sampler["options"].items()}
    return {name: options} if options else name


def _guidance_entries(guidances: list[Record], classes: dict[str, str], samplers: Record) -> list[Any]:
    """The config's list of guidances. Adjacent settings that form a full grid are written as one entry with lists."""
    entries = []
    for name, group in groupby(guidances, lambda guidance: guidance["guidance"]):
        cells = [{key: json.dumps(value) for key, value in each["options"].items()} for each in group]
        lists = {key: list(dict.fromkeys(cell.get(key, "null") for cell in cells)) for key in cells[0]}
        is_grid = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())] == cells
        for grid in [lists] if is_grid else [{key: [value] for key, value in cell.items()} for cell in cells]:
            flags = _flags(name, {key: list(map(json.loads, values)) for key, values in grid.items()})
            flags |= samplers.get(name, {})
            entries.append({classes.get(name, name): flags} if flags else classes.get(name, name))
    return entries


def _flags(name: str, grid: dict[str, list[Any]]) -> Record:
    """The flags for a grid of options. An option that no flag can express exactly goes under `option`, as JSON."""
    kind, flags = BUILT_IN.get(name), {}
    flag_of = {option: alias for alias, option in accepted(kind).items() if alias in OPTIONS}
    for option, values in grid.items():
        if values == [None] and (kind or option in CONTROLS):
            continue
        is_plain = all(isinstance(value, str | int | float) for value in values) or option == "interval"
        if option in flag_of and is_plain and None not in values:
            if values != [parameters(kind)[option].default] or option in ("scale", "rho", "keep", "depth"):
                flags[flag_of[option]] = values if len(values) > 1 else values[0]
        else:
            flags.setdefault("option", []).append(f"{option}={json.dumps(values, ensure_ascii=False)[1:-1]}")
    return flags
