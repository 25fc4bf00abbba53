"""Brings what earlier releases stored to today's form, in memory. No other module knows how old a folder is."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from acfg.evals.arms import name_arms
from acfg.evals.records import GUIDANCE_KEYS, INDEPENDENT_DRAWS, WIDER_NEAR, Keys, Record, arm_id, read_spec
from acfg.evals.replies import ended_at_stop_string
from acfg.evals.spec import Spec, without
from acfg.evals.tasks.planning import puzzle_of
from acfg.evals.tasks.task import Request, Task
from acfg.method.builtin import BUILT_IN
from acfg.method.options import parameters
from acfg.scoring.draws import is_enumerated
from acfg.settings import APPROXIMATIONS, MAX_SAMPLES, Settings
from acfg.util.reasoning import without_reasoning

if TYPE_CHECKING:
    from acfg.models.model import Model

# What is wrong with an old run's answers. The first rules out any verdict, and the second one against another run.
SHARED_DRAWS = (
    "An earlier version of acfg ran {} with the same maskings for every item, which can show false differences. "
    "Run the same `acfg eval` command again: it recomputes only the sampled likelihoods."
)
OLD_REPLIES = (
    "An earlier version of acfg ran {}, and stopped or parsed some of its replies by other rules. "
    "Run the same `acfg eval` command again: it regenerates only the replies that were cut off."
)
OLD_REPEATS = "Warning: questions repeat in {}, and its intervals are too narrow. `acfg grade` corrects them."
# How each file of a report began in version 0.1, which kept no digests of them.
REPORT_BEGINNINGS = {
    "report.html": r"<!doctype html>.{0,400}<title>acfg report",
    "report.md": r"(.*\n)?## ([^\n]*: scores with 95% intervals|Does guidance help\?)\n",
    "report-paper.md": r"## Guidance on |\n\Z",
    "report-paper.tex": r"% Needs \\usepackage\{adjustbox,booktabs\}\n",
    "report.tex": r"% Needs \\usepackage\{adjustbox,booktabs\}\n\n\\begin\{table\*\}",
    "report.csv": r"run,task,level,metric,filter,guidance,scale,",
    "report-comparisons.csv": r"task,metric,setting,against,held_out,|\r\n\Z",
    "report-flipped.csv": r"task,metric,setting,against,item,|\r\n\Z",
}


def is_old_report(name: str, content: bytes) -> bool:
    beginning = content[:2000].decode("utf-8-sig", "replace")
    return name in REPORT_BEGINNINGS and bool(re.match(REPORT_BEGINNINGS[name], beginning, re.DOTALL))


def upgrade_record(record: Record) -> Record:
    """A row, a cost or an item, with its guidance's `options` and its `arm`."""
    return record if "arm" in record else _with_options(record) | {"arm": arm_id(record)}


def _with_options(record: Record) -> Record:
    if "options" in record:
        return record
    defaults = parameters(BUILT_IN.get(record["guidance"]))
    return record | {"options": {name: record.get(name) for name in defaults}, "source": None, "fingerprint": None}


def upgrade_manifest(manifest: Record) -> Record:
    settings = manifest.get("settings", {})
    return manifest | {"settings": settings | {"guidances": list(map(_with_options, settings.get("guidances", [])))}}


def upgrade_results(results: Record, folder: Path) -> Record:
    if "arms" in results:
        return results
    tables = {key: list(map(upgrade_record, results[key])) for key in ("rows", "costs", "ungraded")}
    keys = ("task", *GUIDANCE_KEYS, "options", "source", "fingerprint", "sampler", "method")
    arms = {each["arm"]: {key: each.get(key) for key in keys} for each in tables["costs"] + tables["ungraded"]}
    name_arms(list(arms.values()), results["settings"].get("tune_sampler", False))
    for table in tables.values():
        table[:] = [record | {"method": arms[record["arm"]]["method"]} for record in table]
    gradings = {part["task"]: part.get("grading", {}) for part in results["tasks"]}
    for row in tables["rows"]:
        grading = gradings.get(row["task"], {})
        is_users = f":{row['metric']}," in grading.get("metric", "") + ","  # its code is not known
        row["grader"] = str(folder.resolve()) if is_users else grading.get("judge", "")
        row["grader"] += f" of {grading['n']}" if row["metric"] == "majority" and "n" in grading else ""
    return upgrade_manifest(results) | tables | {"arms": list(arms.values())}


def flaws_of(item: Record, results: Record, is_repeat: bool) -> set[str]:
    """The messages above that apply to a line of items.jsonl."""
    flaws, settings = {OLD_REPEATS} if is_repeat and "unit" not in item else set(), results["settings"]
    layers = settings["sampler"], item.get("sampler") or {}, *settings.get("per_task", {}).values()
    needs_rest = not isinstance(item["prompt"], str) and not any("stop" in layer for layer in layers)
    for output in item["outputs"]:
        if results["revision"] < INDEPENDENT_DRAWS and output.get("stderr", 0) != 0 and "candidate" in output:
            flaws.add(SHARED_DRAWS)
        if "text" in output and "whole_reply" not in output:
            was_misread = "graded_text" not in output and without_reasoning(output["text"]) != output["text"]
            if was_misread or _stopped_in_reasoning(output) or (needs_rest and ended_at_stop_string(output)):
                flaws.add(OLD_REPLIES)
    return flaws


def stored_spec(manifest: Record) -> Spec:
    spec = read_spec(upgrade_manifest(manifest)["settings"])
    if "loading" in manifest:
        return spec
    # In version 0.1, a preset affected only the planning tasks.
    plain = replace(spec, preset="paper")
    return replace(plain, per_task={entry: {"preset": spec.preset} for entry in plain.entries() if puzzle_of(entry)})


def config_notes(manifest: Record) -> list[str]:
    notes, preset = [], manifest["settings"]["preset"]
    if preset != "paper" and "loading" not in manifest and not all(map(puzzle_of, stored_spec(manifest).entries())):
        notes.append(f"When this ran, the preset {preset} affected only the planning tasks.")
    if manifest["revision"] < WIDER_NEAR and any("speed" in s for task in manifest["tasks"] for s in task["settings"]):
        notes.append("The named speeds stood for other settings when this ran. See `tasks` in run.json for those.")
    return notes


def as_it_ran(task: Task, manifest: Record) -> tuple[Task, Record] | None:
    """The task with the requests that the run made, and its stored cuts. None if the run did not make them."""
    parts = [part for part in manifest["tasks"] if part["task"] == task.name]
    if not any(part.get("sampler", {}) == task.variant for part in parts):
        # Likelihoods were computed with only the first of several block lengths.
        if task.variant.get("block") not in (part["settings"][0].get("block") for part in parts):
            return None
        task.variant = without(task.variant, ["block"])
    if not (parts := [part for part in parts if part.get("sampler", {}) == task.variant]):
        return None
    if "arms" not in manifest and task.is_generation:
        names = (*APPROXIMATIONS, "threshold_given")  # the named speeds stood for other settings
        used = next((part for part in parts if part["items"] == task.size), parts[0])["settings"][0]
        used = {name: used[name] for name in names if name in used}
        task = task.with_items(replace(item, repeat=0) for item in task.items).with_requests(
            lambda each: replace(each, settings=without(each.settings, names) | used, sample=each.sample % MAX_SAMPLES)
        )
    return task, {item: count for part in parts for item, count in part.get("cuts", {}).items()}


def precedence(answer: Record) -> int:
    """Rank the answers that share a key. A regenerated reply beats an old one, and a whole reply beats a cut one."""
    return 1 + answer["whole_reply"] if "whole_reply" in answer else 0


def find_key(keys: Keys, stored: Mapping[str, Record], request: Request) -> str:
    """The request's key, or an older one whose answer is still valid."""
    if (key := keys.of(request)) in stored:
        return key
    bare = replace(request, row=None)
    # Before version 0.4, no code could read a row, and no answer had `guided`.
    older = keys.of(bare) if keys.reads_row(request) and keys.name != "negative" else key
    if older in stored and stored[older].get("guided") is None:
        return older
    # A likelihood of revision 1 stays valid if it used no random draws.
    older = keys.of(bare, revision=1) if request.kind == "likelihood" else key
    return older if older in stored and is_enumerated(stored[older]["tokens"], request.settings["samples"]) else key


def _stopped_in_reasoning(answer: Record) -> bool:
    """Whether the reply was stopped at a stop string during its reasoning, before any answer."""
    if "whole_reply" in answer or not answer.get("stop_string", answer["finish_reason"] == "stop"):
        return False
    return bool(answer["text"].strip()) and not without_reasoning(answer["text"]).strip()


def is_outdated(answer: Record, request: Request, model: "Model") -> bool:
    """Whether a correction may have changed a stored answer, which must then be computed again."""
    from acfg.sampling.answer import end_texts, ends_at_special_tokens

    if "network_tokens" not in answer and model.dtype.itemsize < 4:  # the first release's LM head rounded the logits
        return True
    if request.kind != "generation":
        return False
    is_cut = _stopped_in_reasoning(answer) or (ended_at_stop_string(answer) and request.whole_reply)
    if is_cut and request.settings.get("stop"):
        return True
    if "whole_reply" in answer:  # those before it may have run past the end of their turn
        return False
    settings = Settings(chat=not isinstance(request.prompt, str), **request.settings)
    if "stop_string" not in answer and ends_at_special_tokens(model.tokenizer, settings):
        return True
    return any(end in answer["text"] for end in end_texts(model.tokenizer, settings))
