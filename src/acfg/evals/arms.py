"""Expands a spec into arms, and names them. An arm is one task under one setting of one method, fully resolved.

Answering, grading and the report read only the arms. Their names are the same in every table.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from acfg.errors import SettingError, naming
from acfg.evals.records import Record, arm_id, guidance_record
from acfg.evals.spec import Layer, Listed, Sampling, Spec, without
from acfg.evals.tasks.task import Request, Task, digest
from acfg.method.guidance import CONTROLS, Guidance
from acfg.method.options import OPTIONS
from acfg.settings import BUILT_IN_SAMPLERS, MAX_SAMPLES, Settings, repeats_preset_threshold, with_speed
from acfg.util import group_by

BLOCK_SCORING = ("block", "exact_cache")  # on a block diffusion model, these settings affect likelihoods too
DEFAULTS = Settings()
NAMES = {  # the guidances' names in the paper-style table
    "none": "No guidance",
    "static": "Static CFG",
    "adaptive": "A-CFG",
    "random": "Random re-masking",
    "shallow": "Shallow",
    "short": "Short context",
    "negative": "Negative prompt",
    "context": "Context",
    "model": "Weak model",
}
MAX_VALUE_LENGTH = 40  # characters
# Default choices, such as scope=all, which labels leave out.
DEFAULT_CHOICES = [(name, option.default) for name, option in OPTIONS.items() if isinstance(option.default, str)]


@dataclass(frozen=True, eq=False)
class Arm:
    task: Task  # with the arm's sampler settings in its requests. Arms that differ only in guidance share it
    guidance: Guidance | None
    record: Record  # as it is stored. The arms of a puzzle's levels have equal ones

    @property
    def has_equal_samples(self) -> bool:
        """Whether it draws several samples of each item, which cannot differ."""
        item = self.task.items[0]
        return item.samples > 1 and not is_random(item.requests[0].settings) and self.record["guidance"] != "random"


def expand(
    spec: Spec, tasks: Sequence[Task], block: int | None, fit: Callable[[Task], Task | None], temperature: float = 0
) -> list[Arm]:
    """The arms of the built `tasks`. `block` and `temperature` are the model's own, and `fit` shortens prompts."""
    arms = []
    for task in tasks:
        with naming(task.name):
            samplings = _samplings_that_affect(task, spec.for_task(task.entry).samplings(), block)
        for i, each in enumerate(samplings):
            if temperature and not each.sampler.get("temperature"):  # so that seeds and samples count as random
                samplings[i] = each._replace(sampler=each.sampler | {"temperature": temperature})
        if all(is_random(each.sampler) for each in samplings):  # then a repeated prompt is a new draw
            task = task.with_items(replace(i, repeat=i.requests[0].sample // MAX_SAMPLES) for i in task.items)
        for label, sampler, guidances in samplings:
            resolved = task.with_requests(resolver(sampler, block))
            resolved.variant = label
            if (fitted := fit(resolved)) is None:
                continue
            for listed in guidances if task.is_guided else [Listed(None, guidance_record(None))]:
                record = {"task": task.name, **listed.record, "sampler": fitted.variant or None}
                arms.append(Arm(fitted, listed.guidance, record | {"method": listed.method}))
    name_arms([arm.record for arm in arms], spec.tune_sampler)
    return arms


def is_random(settings: Layer) -> bool:
    """Whether samples of one prompt can differ. A sampler that we do not know may draw random numbers."""
    is_plain = re.fullmatch(r"default|speculative(\(.*)?", str(settings.get("sampler", "default")))
    return Settings.of(settings).is_random or not is_plain


def _samplings_that_affect(task: Task, samplings: list[Sampling], block: int | None) -> list[Sampling]:
    """Merge the samplings that give a likelihood task the same requests."""
    if task.is_generation:
        return samplings
    used, merged = ("suffix", "block") if block else ("suffix",), dict[str, Sampling]()
    for label, sampler, guidances in samplings:
        label = {name: value for name, value in label.items() if name in used}
        known = merged.setdefault(digest(label), Sampling(label, sampler, [])).guidances
        known += [listed for listed in guidances if not any(listed is other for other in known)]
    return list(merged.values())


def resolver(sampler: Layer, block: int | None) -> Callable[[Request], Request]:
    """A function that applies the sampler's settings to a request."""
    known: dict[str, tuple[Layer, bool]] = {}  # a task's requests have few different settings

    def resolve(request: Request) -> Request:
        is_generation = request.kind == "generation"
        if (key := f"{request.kind} {request.settings}") not in known:
            settings = _request_settings(request, sampler, block)
            known[key] = settings, is_generation and is_random(request.settings | sampler)
        settings, can_differ = known[key]
        # A chat model writes its whole reply, and the task's stop strings apply afterwards. A user's apply at once.
        is_whole = is_generation and not isinstance(request.prompt, str) and "stop" not in sampler
        sample = request.sample if can_differ else request.sample % MAX_SAMPLES
        return replace(request, settings=settings, whole_reply=is_whole, sample=sample)

    return resolve


def _request_settings(request: Request, sampler: Layer, block: int | None) -> Layer:
    """These are part of an answer's key. Defaults are left out, so that adding a setting changes no key."""
    if request.kind != "generation":
        used = (*(("suffix",) if request.kind == "likelihood" else ()), *(BLOCK_SCORING if block else ()))
        given = {name: sampler[name] for name in used if name in sampler}
        return request.settings | {name: value for name, value in given.items() if value != getattr(DEFAULTS, name)}
    settings = with_speed(request.settings | sampler)
    checked = Settings.of(settings)
    if checked.steps == checked.length and checked.sampler == "default" and not block:
        settings.pop("steps", None)
    if checked.constraint:  # a stop string must not cut a match
        settings.pop("stop", None)
    settings = {name: value for name, value in settings.items() if getattr(checked, name) != getattr(DEFAULTS, name)}
    return settings | ({"threshold_given": True} if block and repeats_preset_threshold(sampler) else {})


def name_arms(records: Sequence[Record], tune_sampler: bool) -> None:
    """Complete each arm's record with its id and the name of its method. So far, only named methods have one."""
    labels = [(record["sampler"] or {}).get("sampler", "default") for record in records]
    # A label ends in a digest of the sampler's code, which is shown only to tell two samplers apart.
    versions = Counter(label.rsplit("@", 1)[0] for label in set(labels))
    for record, label in zip(records, labels, strict=True):
        name = label if versions[label.rsplit("@", 1)[0]] > 1 else label.rsplit("@", 1)[0]
        record |= {"arm": arm_id(record), "is_named": bool(record["method"])}
        record["sampler_name"] = "" if name == "default" else name
        record["method"] = str(MethodName.of(record, tune_sampler))


def check_arms(arms: Sequence[Arm], spec: Spec) -> None:
    """Refuse a run whose scores would not mean what they say."""
    for name, own in by_name(arms).items():
        by_entry = group_by(own, lambda arm: arm.task.entry).values()
        lists = {frozenset(digest(arm.record["sampler"]) for arm in each) for each in by_entry}
        if spec.tune_sampler and len(lists) > 1:
            raise ValueError(f"the levels of {name} are tuned together: give them the same lists, or separate runs")
        if all(arm.has_equal_samples for arm in own):
            raise SettingError(f"{name}: greedy decoding makes all n samples the same. Give a temperature above 0", "n")
    for task in by_task(arms):
        for item in task.items:
            task.check_item(item)
    named = {arm.record["method"] for arm in arms if arm.record["is_named"]}
    if taken := named & {arm.record["method"] for arm in arms if not arm.record["is_named"]}:
        raise SettingError(f"two methods are named {min(taken)}: rename yours", "methods")


def by_task(arms: Sequence[Arm]) -> dict[Task, list[Arm]]:
    """Group the arms that have the same requests."""
    return group_by(arms, lambda arm: arm.task)


def by_name(arms: Sequence[Arm]) -> dict[str, list[Arm]]:
    """Group the arms that are tuned and compared together. A puzzle's levels have one name."""
    return group_by(arms, lambda arm: arm.task.name)


class MethodName(NamedTuple):
    """What the arms of one method share. Tuning chooses among them."""

    given: str = ""  # the user's name for it, in place of the next three
    guidance: str = ""
    sampler: str = ""  # empty for the default sampler
    settings: str = ""
    origin: str = ""  # the run, if a report has runs that differ in more than their settings

    @classmethod
    def of(cls, arm: Mapping[str, Any], tune_sampler: bool = False, origin: str = "") -> "MethodName":
        """Without a name from the user, a method is a guidance under one combination of sampler settings.

        With `tune_sampler` it is a guidance under all of them, except that each of the user's samplers stays a method.
        """
        if arm["is_named"]:
            return cls(arm["method"], origin=origin)
        if not tune_sampler:
            return cls("", arm["guidance"], arm["sampler_name"], _settings_label(arm), origin)
        function = re.split(r"[(@]", arm["sampler_name"])[0]
        return cls("", arm["guidance"], "" if function in BUILT_IN_SAMPLERS else function, "", origin)

    def __str__(self) -> str:
        parts = [part for part in (self.guidance, self.sampler) if part not in ("", "none")]
        return _with_details(self.given or " + ".join(parts) or self.guidance, self.origin, self.settings)

    @property
    def for_paper(self) -> str:
        is_shown = self.guidance != "none" or not self.sampler
        return str(self._replace(guidance=NAMES.get(self.guidance, self.guidance) if is_shown else ""))


def arm_title(arm: Mapping[str, Any], origin: str = "") -> str:
    """The arm's method with all its settings. It is unique among a run's arms of one task."""
    if not arm["is_named"]:
        return str(MethodName.of(arm, origin=origin)._replace(guidance=guidance_label(arm)))
    guidance = "" if arm["guidance"] == "none" else guidance_label(arm)
    return _with_details(arm["method"], origin, guidance, arm["sampler_name"], _settings_label(arm))


def _with_details(name: str, *details: str) -> str:
    return f"{name} ({' '.join(filter(None, details))})" if any(details) else name


def _settings_label(arm: Mapping[str, Any]) -> str:
    return sampler_label(without(arm["sampler"] or {}, ["sampler"]))


def guidance_label(row: Mapping[str, Any], variant: str = "") -> str:
    words = [row["guidance"]]
    if row["scale"] is not None:
        ramp = "" if row.get("final_scale") is None else f" to {_format_option(row['final_scale'])}"
        words.append(f"w={_format_option(row['scale'])}{ramp}")
    options = row["options"]
    for name in sorted(options, key=lambda name: name in CONTROLS):
        is_default = options[name] is None or (name, options[name]) in DEFAULT_CHOICES
        if not is_default and name not in ("scale", "final_scale"):
            words.append(f"{name}={_format_option(options[name])}")
    return _with_details(" ".join(words), variant)


def _format_option(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, list) and all(isinstance(each, int | float) for each in value):
        text = ",".join(map(_format_option, value))
    elif isinstance(value, str) and re.fullmatch(r"[\w./-]+", value):
        text = value
    else:
        text = json.dumps(value, ensure_ascii=False)
    # Labels must be unique, so a shortened value ends with a digest of the full value.
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 10]}...{digest(text)[:7]}"


def sampler_label(sampler: Mapping[str, Any] | None) -> str:
    words = []
    for name, value in (sampler or {}).items():
        words.append(f"{name}={'none' if value is None else value if name == 'sampler' else _format_option(value)}")
    return " ".join(words)
