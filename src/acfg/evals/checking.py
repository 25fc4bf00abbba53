"""Checks all requests before the run starts, so that none fails hours later. Most need no full tokenization."""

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

PARAGRAPH_MARGIN = 4  # extra tokens a paragraph: the blank line, and tokens that change where two parts join
SPECIAL_TOKEN_MARGIN = 16  # more than a BOS, a closing separator and joining the answer can add
CACHED_PARAGRAPHS = 4096


class Checker:
    def __init__(self, answerer: Answerer) -> None:
        self.answerer, self.model = answerer, answerer.model
        self._paragraph_tokens = lru_cache(CACHED_PARAGRAPHS)(self._count_tokens)
        self._last_prompt: tuple[str, int] = "", 0  # and its token count, cached because an item's choices share it

    def _count_tokens(self, text: str) -> int:
        check_vocabulary(self.model, ids := self.model.tokenizer.encode(text))
        return len(ids)

    def rough_size(self, request: Request) -> tuple[int, int] | None:
        """An upper bound on the input's tokens and an estimate of the answer's, or None if the input may not fit.

        Each paragraph is tokenized separately and cached, because a task's prompts share their few-shot examples.
        """
        prompt, settings = request.prompt, request.settings
        if not isinstance(prompt, str) or request.kind == "rolling" or domain_of(self.model).prompt_pattern:
            return None
        if prompt != self._last_prompt[0]:
            check_size(prompt)
            self._last_prompt = (
                prompt,
                sum(self._paragraph_tokens(part) + PARAGRAPH_MARGIN for part in prompt.split("\n\n")),
            )
        check_size(request.answer)
        answer = settings["length"] if request.kind == "generation" else self._paragraph_tokens(request.answer or "")
        size = self._last_prompt[1] + answer + self._paragraph_tokens(settings.get("suffix", "")) + SPECIAL_TOKEN_MARGIN
        return (size, answer) if answer and size <= self.model.max_length else None

    def sizes(self, request: Request, guidances: Sequence[Guidance | None] = ()) -> list[tuple[int, int]]:
        """The approximate (input tokens, answer tokens) of each window. Raises if the request cannot be answered."""
        self.answerer.check_settings(request)
        # Only an input that follows from the row or another model can fail on one request and not on the others.
        may_not_fit = any(
            each and (isinstance(each, NegativePrompt | WeakModel) or each.row_fields) for each in guidances
        )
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
