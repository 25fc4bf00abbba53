"""Generates for many prompts, on one rank or several. Prompts are tokenized lazily, and answers come out in order."""

from collections.abc import Iterator, Sequence
from typing import Any

from acfg.errors import PromptError
from acfg.method.guidance import Guidance, Prompt, traits
from acfg.models import Model
from acfg.sampling.generation import checked_layout, checked_settings
from acfg.sampling.plan import can_be_tried
from acfg.sampling.scheduler import Scheduler
from acfg.sampling.sequence import Denoising, Generation
from acfg.settings import Settings
from acfg.util.ranks import Ranks


def generate_in_order(
    model: Model,
    prompts: Sequence[Prompt],
    rows: Sequence[Any],
    guidance: Guidance | None,
    settings: Settings,
    batch: dict[str, Any],
    team: Ranks,
    start: int = 0,
) -> Iterator[tuple[int, Generation]]:
    """Yield the answers from index `start` on. A bad prompt raises on every rank, after all earlier answers."""
    settings = checked_settings(model, prompts, guidance, settings)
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
        for index, sequence in Scheduler(model, **batch).run(sequences()):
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
