"""`generate` and `stream`: two thin layers over the sampler."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from acfg.errors import PromptError, SettingError
from acfg.method.builtin import DEFAULT, RandomRemask
from acfg.method.guidance import Guidance, Prompt, check_guidance, is_built_in
from acfg.models import Model
from acfg.sampling.prompts import Canvas, make_canvas
from acfg.sampling.sampler import Sampler
from acfg.sampling.sequence import Denoising, Generation, check_canvas
from acfg.settings import BATCH_TOKENS, GenerateKeywords, Settings
from acfg.util.checks import as_list, is_ids
from acfg.util.frames import prompts_in
from acfg.util.logs import log


@dataclass(frozen=True)
class Step:
    """One sequence after one of its steps."""

    index: int  # where its result stands in the list that `generate` would return
    ids: list[int]  # the answer so far, with its masks
    revealed: list[int]  # the indices of `ids` that this step filled, or edited
    text: str  # the start of the answer that is already final
    result: Generation | None  # set at its last step


def generate(
    model: Model,
    prompts: Prompt | Iterable[Prompt],
    guidance: Guidance | None = DEFAULT,
    *,
    batch_size: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    **settings: Unpack[GenerateKeywords],
) -> list[Generation]:
    """One result for each prompt, in order; with `n`, that many in a row for each.

    A prompt is text, a list of ids (used as they are) or a list of chat messages. `prompts` may also be a table
    with a `prompt` or `messages` column. docs/generation.md has the settings.
    """
    steps = stream(model, prompts, guidance, batch_size=batch_size, batch_tokens=batch_tokens, **settings)
    results = {step.index: step.result for step in steps if step.result}
    return [results[index] for index in range(len(results))]


def stream(
    model: Model,
    prompts: Prompt | Iterable[Prompt],
    guidance: Guidance | None = DEFAULT,
    *,
    batch_size: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    **settings: Unpack[GenerateKeywords],
) -> Iterator[Step]:
    """As `generate`, but yields every step. All prompts are checked before this returns."""
    checked = Settings.of(settings)
    listed = _listed(prompts)
    check_sampling(listed, guidance, checked)
    sampler = Sampler(model, batch_size, batch_tokens)
    canvases = [checked_canvas(model, i, prompt, guidance, checked) for i, prompt in enumerate(listed)]
    sequences = (Denoising(model, canvas, guidance, checked, k) for canvas in canvases for k in range(checked.n))
    return (_snapshot(index, sequence) for index, sequence in sampler.run(enumerate(sequences)))


def check_sampling(prompts: Sequence[Prompt], guidance: Guidance | None, settings: Settings) -> None:
    check_guidance(guidance)
    is_deterministic = guidance is None or (is_built_in(guidance) and not isinstance(guidance, RandomRemask))
    if settings.n > 1 and not settings.temperature and settings.order != "random" and is_deterministic:
        raise ValueError(f"n={settings.n} needs a temperature above 0: greedy samples would all be the same")
    if (settings.temperature or settings.order == "random") and len({repr(as_list(p)) for p in prompts}) < len(prompts):
        log.warning("equal prompts get equal samples. For different samples of a prompt, give it once, with n (--n)")


def checked_canvas(model: Model, index: int, prompt: Prompt, guidance: Guidance | None, settings: Settings) -> Canvas:
    try:
        canvas = make_canvas(model, prompt, settings)
        check_canvas(model, canvas, [guidance], settings)
    except SettingError:
        raise  # no fault of this prompt's
    except ValueError as error:
        raise PromptError(index, error) from None
    return canvas


def _listed(given: Any) -> list[Prompt]:
    prompts = prompts_in(given)
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list):
        raise ValueError(f"prompts must be a prompt, a list of prompts or a table, not {prompts!r:.80}")
    if prompts and (is_ids(prompts) or isinstance(prompts[0], Mapping)):
        return [prompts]
    return prompts


def _snapshot(index: int, sequence: Denoising) -> Step:
    answer = sequence.answer  # a block diffusion model also fills the rest of its last block
    revealed = [position - answer.start for position in sequence.revealed if position < answer.stop]
    return Step(index, sequence.ids[answer].tolist(), revealed, sequence.text, sequence.result)
