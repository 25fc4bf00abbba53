"""The flipped items of a comparison (those on which one setting scored higher), with both answers."""

from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

from acfg.evals.records import Record
from acfg.evals.tasks.task import digest, metric_label
from acfg.report.runs import Cell
from acfg.report.study import Comparison
from acfg.report.tables import as_text


def flipped_items(comparison: Comparison, limit: int | None = None) -> Iterator[Record]:
    cell, metric = comparison.ours, comparison.metric
    names = list(cell.offsets)
    shared = _shared_examples([cell.records(item)[0] for item in dict.fromkeys((names[0], names[-1]))])
    for won in (True, False):
        for item in comparison.flipped(won)[:limit]:
            ours, theirs = _flipped_pair(comparison, item, won)
            yield {
                "item": ours["item"],
                "fields": as_text(ours["fields"] or ""),
                "outcome": "won" if won else "lost",
                "prompt": as_text(ours["prompt"]),
                "target": as_text(ours["target"]),
                "output": _format_outputs(ours),
                "output_against": _format_outputs(theirs),
                "seed": ours.get("seed"),
                "question": _question(ours, shared),
                "answer": _right_answer(ours),
                "pick": _model_answer(ours, metric, cell.kind),
                "pick_against": _model_answer(theirs, metric, cell.kind),
                "mark": _grade_label(ours, metric, cell),
                "mark_against": _grade_label(theirs, metric, comparison.theirs),
            }


def _score(record: Record, metric: str) -> float:
    return next(float(score["value"]) for score in record["scores"] if metric_label(score) == metric)


def _flipped_pair(comparison: Comparison, item: str, won: bool) -> tuple[Record, Record]:
    """Choose one record of each setting, among the item's seeds and repeats, that best shows the win or loss."""
    sign = comparison.contest.direction * (1 if won else -1)

    def preference(pair: tuple[Record, Record]) -> tuple[bool, bool, float]:
        gain = sign * (_score(pair[0], comparison.metric) - _score(pair[1], comparison.metric))
        return gain > 0, all(pair[0].get(key) == pair[1].get(key) for key in ("item", "seed")), gain

    pairs = ((a, b) for a in comparison.ours.records(item) for b in comparison.theirs.records(item))
    return max(pairs, key=preference)


def _grade_label(record: Record, metric: str, cell: Cell) -> str:
    """`right` or `wrong` where the score means that, and otherwise the score itself."""
    score = _score(record, metric)
    row = next(row for row in cell.rows if metric_label(row) == metric)
    has_right_answer = record["target"] != "" and metric in cell.rates and row["higher_is_better"]
    return ("right" if score else "wrong") if has_right_answer and score in (0, 1) else f"{metric} {score:.4g}"


def _prompt_text(prompt: Any) -> str:
    """A prompt's text. For a conversation, it starts at the last user message."""
    if isinstance(prompt, str):
        return prompt
    last_user = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=0)
    return "\n".join(as_text(message.get("content") or "") for message in prompt[last_user:])


def _prompts(record: Record) -> list[str]:
    return [_prompt_text(output.get("prompt", record["prompt"])) for output in record["outputs"]]


def _common_words(texts: list[str]) -> str:
    """The common prefix of the texts, cut after its last whole word."""
    shared = commonprefix(texts)  # noqa: RUF071 (not paths)
    return shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]


def _shared_examples(records: list[Record]) -> str:
    """The paragraphs that all these prompts start with. TruthfulQA includes few-shot examples in each question."""
    shared = commonprefix([_prompt_text(record["prompt"]) for record in records])  # noqa: RUF071 (not paths)
    return shared[: shared.rfind("\n\n") + 2] if len(records) > 1 and "\n\n" in shared else ""


def _question(record: Record, shared: str) -> str:
    """The prompt without its few-shot examples. The record's digest of the question shows where the question starts."""
    prompts = _prompts(record)
    if len(set(prompts)) > 1:  # as in WinoGrande, the choices fill a gap in the prompt
        return _common_words(prompts).rpartition("\n\n")[2] + "_" + record["outputs"][0].get("candidate", "")
    paragraphs = prompts[0].split("\n\n")
    endings = ("\n\n".join(paragraphs[start:]) for start in range(len(paragraphs)))
    question = next((ending for ending in endings if digest(ending) == record["question"]), paragraphs[-1])
    return question.removeprefix(shared)


def _choices(record: Record) -> list[str]:
    prompts = _prompts(record)
    if len(set(prompts)) > 1:
        return [prompt.removeprefix(_common_words(prompts)) for prompt in prompts]
    return [output.get("candidate", "").strip() for output in record["outputs"]]


def _right_answer(record: Record) -> str:
    target = record["target"]
    is_choice = len(record["outputs"]) > 1 and "candidate" in record["outputs"][0]
    # In some tasks the target is not the index of the right choice, or is not stored. Then show nothing.
    if is_choice and len(set(_prompts(record))) > 1:
        return ""
    if is_choice and str(target).isdigit() and int(target) < len(choices := _choices(record)):
        return choices[int(target)] if isinstance(target, int) else ""
    return " / ".join(map(as_text, target)) if isinstance(target, list) else as_text(target)


def _model_answer(record: Record, metric: str, kind: str) -> str:
    """The answer that the model gave: its generated text, or the choice that it ranked first by this metric."""
    outputs = record["outputs"]
    if texts := [output.get("graded_text", output["text"]) for output in outputs if "text" in output]:
        return texts[0] if len(texts) == 1 else "\n".join(f"{i}: {text}" for i, text in enumerate(texts, 1))
    if len(outputs) == 1 and "greedy" in outputs[0]:
        return _choices(record)[0] if outputs[0]["greedy"] else "(other words)"
    if len(outputs) == 1 or any("value" not in output for output in outputs):
        return _format_outputs(record)
    values = [output["value"] for output in outputs]
    if metric.startswith("acc_mutual_info"):  # the second half holds the same candidates without the prompt
        half = len(values) // 2
        values = [value - without_prompt for value, without_prompt in zip(values[:half], values[half:], strict=False)]
    elif metric.startswith(("acc_norm", "acc_bytes")):
        # Divide each log-likelihood by the choice's length, measured as the task's grader does.
        choice_texts = [output["candidate"] for output in outputs]
        choice_texts = [text.strip() if kind == "own" else text.removeprefix(" ") for text in choice_texts]
        if len(set(prompts := _prompts(record))) > 1:
            choice_texts = [prompt.rpartition("\n\n")[2] for prompt in prompts]
        sizes = [len(text.encode()) if metric.startswith("acc_bytes") else len(text) for text in choice_texts]
        values = [value / max(size, 1) for value, size in zip(values, sizes, strict=True)]
    return _choices(record | {"outputs": outputs[: len(values)]})[values.index(max(values))]


def _format_outputs(record: Record) -> str:
    """The generated text, or each candidate's log-likelihood."""
    lines = []
    for i, output in enumerate(record["outputs"]):
        if "text" in output:
            lines.append(output["text"])
        elif "value" in output:
            lines.append(f"{i}: {output['value']:.2f} {output.get('candidate', '').strip()}")
        if "greedy" in output:
            lines.append("writes the target" if output["greedy"] else "writes something else")
    return "\n".join(lines)
