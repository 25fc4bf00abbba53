"""The items that one setting won or lost against another, with what each answered."""

import json
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from acfg.evals.records import Record
from acfg.evals.tasks.task import digest
from acfg.report.labels import metric_label
from acfg.report.runs import Cell
from acfg.report.study import Comparison


def flipped_items(comparison: Comparison, most: int | None = None) -> Iterator[Record]:
    cell, metric = comparison.ours, comparison.metric
    names = list(cell.offsets)
    shared = _shared_examples([cell.records(item)[0] for item in dict.fromkeys((names[0], names[-1]))])
    for won in (True, False):
        for item in comparison.flipped(won)[:most]:
            ours, theirs = _flipped_pair(comparison, item, won)
            yield {
                "item": ours["item"],
                "fields": _spelled(ours["fields"] or ""),
                "outcome": "won" if won else "lost",
                "prompt": _spelled(ours["prompt"]),
                "target": _spelled(ours["target"]),
                "output": _outputs(ours),
                "output_against": _outputs(theirs),
                "seed": ours.get("seed"),
                "question": _question(ours, shared),
                "answer": _right_answer(ours),
                "pick": _pick(ours, metric, cell.kind),
                "pick_against": _pick(theirs, metric, cell.kind),
                "mark": _mark(ours, metric, cell),
                "mark_against": _mark(theirs, metric, comparison.theirs),
            }


def _score(record: Record, metric: str) -> float:
    return next(float(score["value"]) for score in record["scores"] if metric_label(score) == metric)


def _flipped_pair(comparison: Comparison, item: str, won: bool) -> tuple[Record, Record]:
    """Among the item's seeds and repeats, the two records that differ most in the way that their means do."""
    sign = comparison.direction * (1 if won else -1)

    def fitness(pair: tuple[Record, Record]) -> tuple[bool, bool, float]:
        gain = sign * (_score(pair[0], comparison.metric) - _score(pair[1], comparison.metric))
        return gain > 0, all(pair[0].get(key) == pair[1].get(key) for key in ("item", "seed")), gain

    pairs = ((a, b) for a in comparison.ours.records(item) for b in comparison.theirs.records(item))
    return max(pairs, key=fitness)


def _mark(record: Record, metric: str, cell: Cell) -> str:
    score = _score(record, metric)
    row = next(row for row in cell.rows if metric_label(row) == metric)
    has_key = record["target"] != "" and metric in cell.rates and row["higher_is_better"]
    return ("right" if score else "wrong") if has_key and score in (0, 1) else f"{metric} {score:.4g}"


def _text(prompt: Any) -> str:
    """Of a conversation, the last turn that asks."""
    if isinstance(prompt, str):
        return prompt
    asking = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=0)
    return "\n".join(_spelled(message.get("content") or "") for message in prompt[asking:])


def _prompts(record: Record) -> list[str]:
    return [_text(output.get("prompt", record["prompt"])) for output in record["outputs"]]


def _whole_words(texts: list[str]) -> str:
    """What they all begin with."""
    shared = commonprefix(texts)  # noqa: RUF071 (not paths)
    return shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]


def _shared_examples(records: list[Record]) -> str:
    """The paragraphs that different items begin with. TruthfulQA counts its examples as part of each question."""
    shared = commonprefix([_text(record["prompt"]) for record in records])  # noqa: RUF071 (not paths)
    return shared[: shared.rfind("\n\n") + 2] if len(records) > 1 and "\n\n" in shared else ""


def _question(record: Record, shared: str) -> str:
    """Its prompt without the examples. A record has a digest of the question, which tells where that begins."""
    prompts = _prompts(record)
    if len(set(prompts)) > 1:  # as in WinoGrande, the choices fill a gap in the prompt
        return _whole_words(prompts).rpartition("\n\n")[2] + "_" + record["outputs"][0].get("candidate", "")
    paragraphs = prompts[0].split("\n\n")
    endings = ("\n\n".join(paragraphs[start:]) for start in range(len(paragraphs)))
    question = next((ending for ending in endings if digest(ending) == record["question"]), paragraphs[-1])
    return question.removeprefix(shared)


def _choices(record: Record) -> list[str]:
    prompts = _prompts(record)
    if len(set(prompts)) > 1:
        return [prompt.removeprefix(_whole_words(prompts)) for prompt in prompts]
    return [output.get("candidate", "").strip() for output in record["outputs"]]


def _right_answer(record: Record) -> str:
    target, is_choice = record["target"], len(record["outputs"]) > 1 and "candidate" in record["outputs"][0]
    # Some tasks' targets are something else than the right choice's index, or it is not stored at all.
    if is_choice and len(set(_prompts(record))) > 1:
        return ""
    if is_choice and str(target).isdigit() and int(target) < len(choices := _choices(record)):
        return choices[int(target)] if isinstance(target, int) else ""
    return " / ".join(map(_spelled, target)) if isinstance(target, list) else _spelled(target)


def _pick(record: Record, metric: str, kind: str) -> str:
    outputs = record["outputs"]
    if texts := [output.get("graded_text", output["text"]) for output in outputs if "text" in output]:
        return texts[0] if len(texts) == 1 else "\n".join(f"{i}: {text}" for i, text in enumerate(texts, 1))
    if len(outputs) == 1 and "greedy" in outputs[0]:
        return _choices(record)[0] if outputs[0]["greedy"] else "(other words)"
    if len(outputs) == 1 or any("value" not in output for output in outputs):
        return _outputs(record)
    values = [output["value"] for output in outputs]
    if metric.startswith("acc_mutual_info"):  # the second half are the same candidates without the prompt
        half = len(values) // 2
        values = [value - alone for value, alone in zip(values[:half], values[half:], strict=False)]
    elif metric.startswith(("acc_norm", "acc_bytes")):
        # Each is divided by its length, as the task's grader measures that.
        measured = [output["candidate"] for output in outputs]
        measured = [text.strip() if kind == "own" else text.removeprefix(" ") for text in measured]
        if len(set(prompts := _prompts(record))) > 1:
            measured = [prompt.rpartition("\n\n")[2] for prompt in prompts]
        sizes = [len(text.encode()) if metric.startswith("acc_bytes") else len(text) for text in measured]
        values = [value / max(size, 1) for value, size in zip(values, sizes, strict=True)]
    return _choices(record | {"outputs": outputs[: len(values)]})[values.index(max(values))]


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _outputs(record: Record) -> str:
    """What was written, or each candidate's log-likelihood."""
    lines = []
    for i, output in enumerate(record["outputs"]):
        if "text" in output:
            lines.append(output["text"])
        elif "value" in output:
            lines.append(f"{i}: {output['value']:.2f} {output.get('candidate', '').strip()}")
        if "greedy" in output:
            lines.append("writes the target" if output["greedy"] else "writes something else")
    return "\n".join(lines)
