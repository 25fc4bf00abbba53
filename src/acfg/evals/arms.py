"""Expands a spec into arms. An arm is one task under one setting of one method, with everything resolved.

Answering, grading and the report read only the arms.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from acfg.errors import SettingError
from acfg.evals.labels import MethodName
from acfg.evals.records import Record, arm_id, guidance_record
from acfg.evals.spec import Layer, Listed, Sampling, Spec, naming
from acfg.evals.tasks.task import Request, Task, digest, group_by
from acfg.method.guidance import Guidance
from acfg.settings import MAX_SAMPLES, Settings, repeats_preset_threshold, with_speed

BLOCK_SCORING = ("block", "exact_cache")  # on a block diffusion model, these settings affect likelihoods too
DEFAULTS = Settings()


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


def expand(spec: Spec, tasks: Sequence[Task], block: int | None, fit: Callable[[Task], Task | None]) -> list[Arm]:
    """The arms of the built `tasks`. `block` is the model's block length, and `fit` shortens a task's prompts."""
    arms = []
    for task in tasks:
        with naming(task.name):
            samplings = _samplings_that_affect(task, spec.for_task(task.entry).samplings(), block)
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
