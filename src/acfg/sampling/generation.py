"""`generate`, `stream`, and the generation of a long file of prompts: thin layers over the scheduler."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from acfg.errors import PromptError, as_list, is_ids, log, naming_prompt
from acfg.method.builtin import DEFAULT
from acfg.method.guidance import Guidance, Prompt, check_guidance, traits
from acfg.models.model import Model, check_model
from acfg.sampling.choosing import sampler_of
from acfg.sampling.plan import can_be_tried, check_layout
from acfg.sampling.prompts import Layout, make_layout
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising, Generation
from acfg.settings import BATCH_TOKENS, Settings
from acfg.util.ranks import Ranks
from acfg.util.rows import prompts_in

Inputs = tuple[list[Prompt], list[Any]]  # the prompts, and their rows


@dataclass(frozen=True)
class Step:
    """One sequence after one of its steps."""

    index: int  # its index in the list that `generate` would return
    ids: list[int]  # the answer so far, with its masks
    revealed: list[int]  # the indices of `ids` that this step unmasked or edited
    text: str  # the start of the answer that is already final
    result: Generation | None  # set at its last step


def generate(
    model: Model,
    prompts: Prompt | Iterable[Prompt],
    guidance: Guidance | None = DEFAULT,
    *,
    batch_size: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[Generation]:
    """One result for each prompt, in order; with `n`, n consecutive results for each.

    A prompt is text, a list of ids (used as they are) or a list of chat messages. `prompts` may also be a table
    with a `prompt`, `messages` or `question` column. Guidances can read its other columns.
    `chat_template_kwargs` are variables for the chat template, such as `enable_thinking`.
    docs/generation.md has the settings.
    """
    settings |= {"batch_size": batch_size, "batch_tokens": batch_tokens, "chat_template_kwargs": chat_template_kwargs}
    results = {index: each.result for index, each in _run(model, prompts, guidance, settings) if each.result}
    return [results[index] for index in range(len(results))]


def stream(
    model: Model, prompts: Prompt | Iterable[Prompt], guidance: Guidance | None = DEFAULT, **settings: Any
) -> Iterator[Step]:
    """Takes the arguments of `generate`, and yields every step. All prompts are checked before this returns."""
    return _stream_steps(_run(model, prompts, guidance, settings))


def _run(model: Model, prompts: Any, guidance: Guidance | None, settings: Any) -> Iterator[tuple[int, Denoising]]:
    check_model(model)
    model = model.with_template_kwargs(settings.pop("chat_template_kwargs", None))
    scheduler = Scheduler(model, settings.pop("batch_size", None), settings.pop("batch_tokens", BATCH_TOKENS))
    listed, rows = _as_prompt_list(prompts)
    checked = _checked_settings(model, listed, guidance, Settings.of(settings))
    model.check_template_kwargs()
    layouts = [checked_layout(model, i, listed[i], rows[i], guidance, checked) for i in range(len(listed))]
    sequences = (Denoising(model, layout, guidance, checked, k) for layout in layouts for k in range(checked.n))
    return scheduler.run(enumerate(sequences))


def _checked_settings(model: Model, prompts: Sequence[Any], guidance: Guidance | None, settings: Settings) -> Settings:
    """Check the guidance and the settings. Returns the settings with the sampler resolved to a function."""
    check_guidance(guidance)
    settings = replace(settings, sampler=sampler_of(settings), sampler_options=None)
    is_random = settings.is_random or model.runner.has_noise
    is_greedy = not is_random and settings.sampler in ("default", "speculative")
    if settings.n > 1 and is_greedy and not traits(guidance).is_random:
        raise ValueError(f"n={settings.n} needs a temperature above 0: greedy samples would all be the same")
    if is_random and len({repr(as_list(p)) for p in prompts}) < len(prompts):
        log.warning("equal prompts get equal samples. For different samples of a prompt, give it once, with n (--n)")
    return settings


def checked_layout(
    model: Model, index: int, prompt: Prompt, row: Any, guidance: Guidance | None, settings: Settings
) -> Layout:
    with naming_prompt(index):
        check_layout(model, layout := make_layout(model, prompt, settings, row), [guidance], settings)
    return layout


def _as_prompt_list(given: Any) -> Inputs:
    prompts, rows = prompts_in(given)
    if not isinstance(prompts, str | list):
        raise ValueError(f"prompts must be a prompt, a list of prompts or a table, not {prompts!r:.80}")
    if isinstance(prompts, str) or (prompts and (is_ids(prompts) or isinstance(prompts[0], Mapping))):
        prompts = [prompts]
    return prompts, rows or [{}] * len(prompts)


def _stream_steps(steps: Iterator[tuple[int, Denoising]]) -> Iterator[Step]:
    shown: dict[int, tuple[list[int], int]] = {}  # each running sequence's last ids, and their number of inserts
    for index, sequence in steps:
        canvas, mask_id, ids = sequence.canvas, sequence.model.mask_id, sequence.answer_ids
        before, inserts = shown.pop(index, (sequence.shared.plan.ids[sequence.first_span], 0))
        for position, count in canvas._inserts[inserts:]:
            at = position - canvas._span.start
            before = [*before[:at], *[mask_id] * count, *before[at:]]
        pairs = enumerate(zip_longest(ids, before[: len(ids)], fillvalue=mask_id))
        changed = [(old != mask_id, i) for i, (new, old) in pairs if new not in (old, mask_id)]  # (is an edit, index)
        revealed = [i for _, i in sorted(changed)]  # edits come last
        if not sequence.result:
            shown[index] = list(ids), len(canvas._inserts)
        yield Step(index, ids, revealed, sequence.shared.committed.text, sequence.result)


def generate_in_order(
    scheduler: Scheduler, inputs: Inputs, guidance: Guidance | None, settings: Settings, team: Ranks, start: int = 0
) -> Iterator[tuple[int, Generation]]:
    """Yield the answers from index `start` on, in order, on one rank or several.

    Prompts are tokenized as they are needed. A bad prompt raises on every rank, after all earlier answers.
    """
    model, (prompts, rows) = scheduler.model, inputs
    settings = _checked_settings(model, prompts, guidance, settings)
    if guidance and (guidance.row_fields or (can_be_tried(guidance) and traits(guidance).reads_row)):
        for number in range(start // settings.n, len(prompts)):  # a row that lacks a field is refused before the run
            checked_layout(model, number, prompts[number], rows[number], guidance, settings)
    errors: dict[int, PromptError] = {}

    def sequences() -> Iterator[tuple[int, Denoising]]:
        # Ranks take turns, so that they move through the prompts together and few answers wait for an earlier one.
        for index in range(start + team.rank, len(prompts) * settings.n, team.size):
            if errors and index > min(errors):
                return
            number, sample = divmod(index, settings.n)
            try:
                layout = checked_layout(model, number, prompts[number], rows[number], guidance, settings)
            except PromptError as error:
                errors[index] = error
                return
            yield index, Denoising(model, layout, guidance, settings, sample)

    def outcomes() -> Iterator[tuple[int, Generation | PromptError]]:
        for index, sequence in scheduler.run(sequences()):
            if sequence.result:
                yield index, sequence.result
        yield from list(errors.items())

    waiting: dict[int, Generation] = {}
    next_index = start
    for index, outcome in team.gather(outcomes()):
        if isinstance(outcome, PromptError):
            errors[index] = outcome
            continue
        waiting[index] = outcome
        while next_index in waiting:
            yield next_index, waiting.pop(next_index)
            next_index += 1
    if errors:
        raise errors[min(errors)]
