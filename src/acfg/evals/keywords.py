"""Turns the arguments of `acfg.evaluate` into a spec. The command's flags and config become these arguments first."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from acfg.errors import SettingError, check_choice
from acfg.evals.records import guidance_record
from acfg.evals.spec import Layer, Listed, Spec, without
from acfg.method.builtin import Static
from acfg.method.guidance import check_guidance
from acfg.method.options import grid
from acfg.settings import SAMPLER_KEYS
from acfg.util.rows import is_conversation, is_frame, matching_names, rows_of

UNNAMED = "rows"
PROMPT_COLUMNS = ("question", "prompt", "messages")
Rows = list[dict[str, Any]]


class Method:
    """A row of a paper's table: a name, and a grid of settings from which the tuning items choose one.

    `guidance` is a guidance, a name, None, or a list of these. `settings` are the sampler's settings, as in `evaluate`,
    and a list among them is a grid. For a guidance that is given by name, they may also be its options.
    """

    def __init__(self, name: str, guidance: Any = None, **settings: Any) -> None:
        if not isinstance(name, str) or not name.strip():
            raise SettingError(f"a method's name must be text, not {name!r:.80}", "methods")
        self.name, self.guidance, self.settings = name, guidance, settings

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        return f"Method({self.name!r}, {self.guidance!r}{settings})"


def spec_of(tasks: Any, guidances: Any, sampler: Layer, per_task: Any, per_guidance: Any, **fields: Any) -> Spec:
    """`sampler` holds the sampler's settings, and `fields` the other fields of `Spec`."""
    names, rows = named_tasks(tasks)
    listed, methods = _list_guidances(guidances, sampler)
    layers, guidances_of = _by_name("per_task", per_task), {}
    for name, layer in layers.items():
        if "guidances" in layer:
            guidances_of[name], own_methods = _list_guidances(layer.pop("guidances"), sampler | layer)
            if any(settings != methods.get(method, {}) for method, settings in own_methods.items()):
                layer["methods"] = own_methods
        if "per_guidance" in layer:
            layer["per_guidance"] = _per_guidance(layer["per_guidance"], sampler | layer)
    spec = Spec(
        tasks=names,
        rows=rows,
        guidances=listed,
        guidances_of=guidances_of,
        methods=methods,
        sampler=_with_samplers(sampler),
        per_task={name: _with_samplers(layer, sampler) for name, layer in layers.items() if layer},
        per_guidance=_per_guidance(per_guidance, sampler),
        **fields,
    )
    for name in layers:
        known = [each for names in spec.entries().values() for each in names]
        check_choice("task with settings of its own", spec.absolute_name(name), known)
    own_specs = list(map(spec.for_task, spec.entries()))
    running = {each.record["guidance"] for own in own_specs for each in own.guidances if not each.method}
    for layer in ({"per_guidance": per_guidance}, *layers.values()):
        for name in layer.get("per_guidance") or ():
            check_choice("guidance in per_guidance", name, sorted(running))
    for own in own_specs:
        own.samplings()  # checks every combination of the sampler's settings
    return spec


def _list_guidances(given: Any, inherited: Layer) -> tuple[list[Listed], dict[str, Layer]]:
    """The guidances in a list, and the sampler settings of each method in it."""
    listed, methods = [], {}
    for each in _as_list(given):
        if not isinstance(each, Method):
            listed += _guidances(each, {})
            continue
        if each.name in methods:
            raise SettingError(f"two methods are named {each.name}: rename one", "methods")
        options = without(each.settings, [*SAMPLER_KEYS, "sampler_options"])
        methods[each.name] = _with_samplers(without(each.settings, options), inherited)
        for part in _as_list(each.guidance):
            listed += [one._replace(method=each.name) for one in _guidances(part, options)]
    return listed, methods


def _as_list(given: Any) -> list[Any]:
    listed = [given] if isinstance(given, str | Listed) or not isinstance(given, Iterable) else list(given)
    if not listed:
        raise ValueError("guidances is empty: for no guidance, give [None]")
    return listed


def _guidances(given: Any, options: Layer) -> list[Listed]:
    if isinstance(given, Listed):
        return [given]
    if isinstance(given, str):
        return guidance_grid(given, {name: v if isinstance(v, list) else [v] for name, v in options.items()})
    for name in options:
        if hasattr(given, name):
            raise SettingError(f"{name} is an option of {given}: give it to the class, or name the guidance", name)
        check_choice("setting of a method", name, SAMPLER_KEYS)
    check_guidance(given)
    return [Listed(given, guidance_record(given))]


def guidance_grid(name: str, values: dict[str, list[Any]]) -> list[Listed]:
    has_no_scale = "scale" not in values
    return [Listed(g, guidance_record(g), None, has_no_scale and type(g) is Static) for g in grid([name], values)]


def _by_name(setting: str, given: Any) -> dict[str, Layer]:
    if not isinstance(given := given or {}, Mapping) or not all(
        isinstance(name, str | os.PathLike) and isinstance(each, Mapping) for name, each in given.items()
    ):
        noun = setting.removeprefix("per_")
        raise ValueError(f"{setting} must be a dict from each {noun}'s name to a dict of settings, not {given!r:.80}")
    return {os.fspath(name): dict(each) for name, each in given.items()}


def _per_guidance(given: Any, inherited: Layer) -> dict[str, Layer]:
    return {name: _with_samplers(each, inherited) for name, each in _by_name("per_guidance", given).items()}


def _with_samplers(layer: Layer, inherited: Layer | None = None) -> Layer:
    """The settings, with `sampler` and `sampler_options` merged into one list of labelled samplers."""
    others = without(layer, ("sampler", "sampler_options"))
    if layer.get("sampler") is None and not layer.get("sampler_options"):
        return others

    from acfg.evals.identity import identified_samplers

    given = layer.get("sampler") or (inherited or {}).get("sampler") or "default"
    return others | {"sampler": identified_samplers(given, layer.get("sampler_options"))}


def named_tasks(tasks: Any) -> tuple[list[str], dict[str, Rows]]:
    names: list[str] = []
    rows: dict[str, Rows] = {}
    for task in _list_tasks(tasks):
        if isinstance(task, str | os.PathLike):
            names += [name.strip() for name in task.split(",")] if isinstance(task, str) else [os.fspath(task)]
            continue
        if _lacks_answers(task):
            raise ValueError(f"these columns have none named 'answer': {', '.join(map(str, task)):.200}")
        for name, table in task.items() if _is_dict_of_tasks(task) else [(UNNAMED, task)]:
            if name in rows:
                raise ValueError(f"two tasks are named {name!r}: give a dict from each one's name to its rows")
            names.append(str(name))
            rows[str(name)] = _to_rows(name, table)
    if not names:
        raise ValueError("tasks is empty")
    return names, rows


def _list_tasks(tasks: Any) -> list[Any]:
    if isinstance(tasks, str | Mapping) or is_frame(tasks) or not isinstance(tasks, Iterable):
        return [tasks]
    tasks = list(tasks)
    return [tasks] if tasks and _is_row(tasks[0]) else tasks


def _is_dict_of_tasks(value: Any) -> bool:
    """Whether the value maps task names to rows, and not column names to columns."""
    return isinstance(value, Mapping) and not matching_names(map(str, value), "answer")


def _lacks_answers(value: Any) -> bool:
    """Whether the value is a dict of columns with no `answer`. Each column would be mistaken for a task of prompts."""
    if not _is_dict_of_tasks(value) or len(value) < 2:
        return False
    columns = [column for name, column in value.items() if str(name).strip().lower() in PROMPT_COLUMNS]
    return any(isinstance(column, list | tuple) and not any(map(_is_row, column)) for column in columns)


def _is_row(value: Any) -> bool:
    """Whether the value is a single row, and not a dict of tasks or of columns."""
    if not isinstance(value, Mapping):
        return False
    if not _is_dict_of_tasks(value) and any(is_conversation(field) for field in value.values()):
        return True
    return any(isinstance(field, str) or not isinstance(field, Iterable) for field in value.values())


def _to_rows(name: str, given: Any) -> Rows:
    is_table = is_frame(given) or (isinstance(given, Iterable) and not isinstance(given, str))
    rows = rows_of(given) if is_table else []
    if all(isinstance(row, str) for row in rows):  # an open-ended task's prompts
        rows = [{"prompt": row} for row in rows]
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f"the task {name!r} must be rows, each a dict, or columns with an answer, not {given!r:.80}")
    return rows
