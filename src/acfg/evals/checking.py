"""Checks requests before the first runs, so that none fails hours into a run. Most need not be tokenized whole."""

from collections.abc import Sequence
from functools import lru_cache

from acfg.evals.answering import Answerer
from acfg.evals.tasks.task import Request
from acfg.method.builtin import NegativePrompt, WeakModel
from acfg.method.guidance import Guidance
from acfg.models.model import check_vocabulary, domain_of
from acfg.sampling.plan import check_layout
from acfg.sampling.prompts import check_size
from acfg.settings import Settings

SEAM = 4  # tokens for a blank line, and for those that come out otherwise where two parts of a text meet
FRAMING = 16  # more tokens than a BOS, a closing separator and the answer's seams can add
KEPT_PARAGRAPHS = 4096


class Checker:
    def __init__(self, answerer: Answerer) -> None:
        self.answerer, self.model = answerer, answerer.model
        self._paragraph_tokens = lru_cache(KEPT_PARAGRAPHS)(self._count)
        self._last_prompt: tuple[str, int] = "", 0  # an item's candidates come in a row

    def _count(self, text: str) -> int:
        check_vocabulary(self.model, ids := self.model.tokenizer.encode(text))
        return len(ids)

    def rough_size(self, request: Request) -> tuple[int, int] | None:
        """A little more than its input's tokens, and about its answer's. None unless it surely fits the model.

        A prompt is counted by its paragraphs, since a task's prompts share their examples.
        """
        prompt, settings = request.prompt, request.settings
        if not isinstance(prompt, str) or request.kind == "rolling" or domain_of(self.model).prompt_pattern:
            return None
        if prompt != self._last_prompt[0]:
            check_size(prompt)
            self._last_prompt = prompt, sum(self._paragraph_tokens(part) + SEAM for part in prompt.split("\n\n"))
        check_size(request.answer)
        answer = settings["length"] if request.kind == "generation" else self._paragraph_tokens(request.answer or "")
        size = self._last_prompt[1] + answer + self._paragraph_tokens(settings.get("suffix", "")) + FRAMING
        return (size, answer) if answer and size <= self.model.max_length else None

    def sizes(self, request: Request, guidances: Sequence[Guidance | None] = ()) -> list[tuple[int, int]]:
        """For each of its windows, about the tokens of its input and its answer. Raises if it cannot be answered."""
        self.answerer.check_settings(request)
        # Other weak passes are no longer than the conditional one, or are a user's, who is not asked in advance.
        may_not_fit = not {NegativePrompt, WeakModel}.isdisjoint(map(type, guidances))
        if not may_not_fit and (size := self.rough_size(request)):
            return [size]
        if request.kind == "generation":
            layouts, settings = [self.answerer.layout(request)], Settings(**request.settings)
        else:
            layouts = [pair.layout(self.model) for pair in self.answerer.pairs(request)]
            settings = Settings(block=request.settings.get("block"))
        for layout in layouts:
            check_layout(self.model, layout, guidances if may_not_fit else [], settings)
        return [(len(layout.ids), layout.answer.stop - layout.answer.start) for layout in layouts]
