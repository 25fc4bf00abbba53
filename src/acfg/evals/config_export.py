"""Builds the config file that repeats a stored run."""

import json
from collections.abc import Iterable
from itertools import groupby, product
from typing import Any

import yaml

from acfg.evals.records import Record, read_settings, upgrade_manifest
from acfg.evals.tasks.options import TUNING_FLAGS
from acfg.evals.tasks.planning import puzzle_of
from acfg.evals.tasks.user_metrics import IN_MEMORY
from acfg.method.builtin import BUILT_IN
from acfg.method.guidance import CONTROLS
from acfg.method.options import OPTIONS, accepted, parameters
from acfg.util.writing import visible


class _Quoted(str):
    """A string that is written in quotes. A config's list of suffixes is read as a list only if each is quoted."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(_Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def config_text(manifest: Record) -> str:
    config, notes = config_of(manifest)
    comments = "".join(f"# {visible(' '.join(note.split()))}\n" for note in notes)
    return comments + yaml.dump(config, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)


def config_of(manifest: Record) -> tuple[Record, list[str]]:
    """The config, keyed by the flags' Python names, and notes on the parts of the run that a config cannot express."""
    manifest = upgrade_manifest(manifest)
    settings, model, options = manifest["settings"], manifest["model"], read_settings(manifest)
    loading = manifest.get("loading", {"model": {"model": model["name"]}, "classes": {}, "opaque": []})
    notes = [f"The task {name} was rows in memory: save them to a file, and give its path." for name in options.rows]
    notes += [f"The option {name} was a Python object: only its name is here." for name in loading["opaque"]]
    for name in dict.fromkeys(each["guidance"] for each in settings["guidances"]):
        if name not in ("none", *BUILT_IN, *loading["classes"]):
            notes.append(f"The class {name} cannot be imported: save it to a file, and write FILE.py:{name}.")
    if "model" not in loading["model"]:
        notes.append(f"The model {model['name']} was not loaded from a checkpoint: save it, and give its path.")

    if options.preset != "paper" and not options.has_recipes and not all(map(puzzle_of, options.entries())):
        notes.append(f"When this ran, the preset {options.preset} affected only the planning tasks.")

    if options.has_old_speeds and any("speed" in each for task in manifest["tasks"] for each in task["settings"]):
        notes.append("The named speeds stood for other settings when this ran. See `tasks` in run.json for those.")

    for metric in options.all_metrics:
        if metric and IN_MEMORY in metric:
            notes.append(f"The metric {metric} cannot be imported: save it to a file, and write FILE.py:function.")

    def entries(indices: Iterable[int], per_guidance: Record) -> list[Any]:
        sampling = {name: with_samplers(each) for name, each in per_guidance.items()}
        return _guidance_entries([settings["guidances"][i] for i in indices], loading["classes"], sampling)

    def with_samplers(sampling: Record) -> Record:
        if isinstance(sampling.get("suffix"), list):
            sampling = sampling | {"suffix": list(map(_Quoted, sampling["suffix"]))}
        labels = sampling.get("sampler", [])
        found = [loading["samplers"][label] for label in ([labels] if isinstance(labels, str) else labels)]
        return sampling | ({"sampler": list(map(_sampler_entry, found))} if found else {})

    for label, each in loading.get("samplers", {}).items():
        if each["name"] is None or each["opaque"]:
            notes.append(f"The sampler {label} or one of its options cannot be imported: save it to a file.")
    per_task = {
        name: with_samplers(dict(options.per_task.get(name, {}))) for name in (*options.tasks, *options.per_task)
    }
    all_indices, guidance_indices = range(len(settings["guidances"])), settings.get("guidances_of", {})
    for each in per_task.values():
        if each.pop("per_guidance", None) is not None:  # a config holds these only in the task's own guidance list
            guidance_indices = dict.fromkeys(options.entries(), all_indices) | guidance_indices
    for name, indices in guidance_indices.items():
        per_task.setdefault(name, {})["guidance"] = entries(indices, options.for_task(name).per_guidance)
    is_shared = not options.entries().keys() <= guidance_indices.keys()
    config = {
        "model": model["name"],
        **loading["model"],
        "revision": model["commit"],
        **{name: model.get(name) for name in ("dtype", "adapter", "quantize", "chat_template_kwargs")},
        **{name: settings[name] for name in ("data_dir", "include_path", "limit", "shots", "samples", "seed")},
        "preset": None if options.preset == "paper" else options.preset,
        "chat": None if options.chat == options.protocol.chat else options.chat,
        "instruction": options.instructions or None,
        "allow_unsafe_code": options.allow_unsafe_code or None,
        **{name: settings.get(name) for name in ("system", "metric", "seeds", "n", "judge")},
        **{name: settings.get(name) for name in ("tune", *TUNING_FLAGS)},
        **with_samplers(options.sampler),
        "guidance": entries(all_indices, options.per_guidance) if is_shared else None,
        "tasks": [{name: each} if each else name for name, each in per_task.items()],
    }
    return _without_none(config), notes


def _sampler_entry(sampler: Record) -> Any:
    name = sampler["name"] or "FILE.py:function"
    # In a config a list means a sweep, so a value that is itself a list is wrapped in another.
    options = {key: [value] if isinstance(value, list) else value for key, value in sampler["options"].items()}
    return {name: options} if options else name


def _without_none(settings: Record) -> Record:
    return {name: value for name, value in settings.items() if value is not None}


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
