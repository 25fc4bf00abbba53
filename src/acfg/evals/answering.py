"""Runs the model on requests. Each answer is plain data, and is yielded as soon as it is ready."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from acfg.errors import check_batch
from acfg.evals.arms import BLOCK_SCORING
from acfg.evals.records import Record
from acfg.evals.tasks.task import Request
from acfg.method.guidance import Guidance
from acfg.method.mixing import Cost
from acfg.models.model import Model
from acfg.sampling.choosing import sampler_of
from acfg.sampling.plan import settings_for
from acfg.sampling.prompts import Layout, check_suffix, make_layout
from acfg.sampling.scheduler import Scheduler, default_batch_size
from acfg.sampling.sequence import Denoising
from acfg.scoring.pairs import Pair, encode_pair, rolling_pairs
from acfg.scoring.scorer import Match, PairScores, Scorer, greedy_matches, total
from acfg.settings import BATCH_TOKENS, Settings
from acfg.util import seeds
from acfg.util.batching import pack
from acfg.util.reasoning import opens_reasoning

GREEDY_BATCH = 32  # how many likelihood requests are decoded together for their greedy match
Answered = tuple[int, dict[int, Record]]  # a request's index, and its answers by the guidance's index
Guidances = Sequence[Guidance | None]


class Answerer:
    def __init__(self, model: Model, batch_size: int | None = None, batch_tokens: int = BATCH_TOKENS) -> None:
        check_batch(batch_size, batch_tokens)
        self.model, self.batch = model, (batch_size, batch_tokens)

    def answer(self, requests: Sequence[Request], guidances: Guidances) -> Iterator[Answered]:
        groups: dict[object, dict[int, Request]] = {}
        for index, request in enumerate(requests):
            # Likelihood requests are grouped by their settings. The scheduler can batch any generation settings.
            shared = () if request.kind == "generation" else request.settings.items()
            groups.setdefault((request.kind, request.greedy, *shared), {})[index] = request
        for group in groups.values():
            first = next(iter(group.values()))
            if first.kind == "generation":
                yield from self._generate(group, guidances)
            elif first.settings["samples"]:
                yield from self._score(group, self.scorer(first, guidances))
            else:  # no metric uses the likelihood
                for index, pair, matches in self._matches(group, self.scorer(first, guidances)):
                    found = [{"greedy": m.matched, "tokens": len(pair.answer)} | _cost_record(m.cost) for m in matches]
                    yield index, dict(enumerate(found))

    def scorer(self, request: Request, guidances: Guidances) -> Scorer:
        settings = request.settings
        block_settings = {name: settings[name] for name in BLOCK_SCORING if name in settings}
        samples = settings["samples"] or 1  # 0 samples means that only the greedy match is wanted
        return Scorer(self.model, guidances, samples, settings["seed"], *self.batch, request.greedy, **block_settings)

    def layout(self, request: Request) -> Layout:
        prompt, tokenizer = request.prompt, self.model.tokenizer
        # An encoder always needs its special tokens.
        if not request.bos and isinstance(prompt, str) and not tokenizer.suffix:
            prompt = self.model.encode_text(prompt, is_prompt=True)
        settings = _settings(request)
        length = self.model.capped_length(settings.length or self.model.default_length)
        layout = make_layout(self.model, prompt, replace(settings, length=length), request.row)
        return replace(layout, prompt=request.prompt)

    def check_settings(self, request: Request) -> None:
        if request.kind == "generation":
            settings_for(self.model, settings := _settings(request))
            sampler_of(settings)
        else:
            check_suffix(self.model, request.settings.get("suffix", ""))

    def pairs(self, request: Request) -> list[Pair]:
        if request.kind == "rolling":
            return rolling_pairs(self.model, request.prompt)
        suffix = request.settings.get("suffix", "")
        pair = encode_pair(self.model, request.prompt, request.answer, suffix=suffix, row=request.row)
        return [pair if request.draws is None else pair._replace(salt=seeds.derive(request.draws))]

    def _generate(self, requests: dict[int, Request], guidances: Guidances) -> Iterator[Answered]:
        # A request's guidances run together, to share forward passes. With a KV cache they cannot share any, and
        # running them separately gives more accurate timings.
        cached = bool(self.model.block) or any("cache" in request.settings for request in requests.values())
        indices, tokenizer = list(range(len(guidances))), self.model.tokenizer
        groups = [[g] for g in indices] if cached else [indices]

        def sequences(group: list[int]) -> Iterator[tuple[tuple[int, int, Record], Denoising]]:
            for index, request in requests.items():
                layout, settings = self.layout(request), _settings(request)
                in_reasoning = opens_reasoning(layout.ids[: layout.answer.start], tokenizer.decode)
                facts = {"whole_reply": request.whole_reply or in_reasoning}
                facts |= {"starts_in_reasoning": True} if in_reasoning else {}
                if facts["whole_reply"]:  # a reply's text leaves out special tokens, so only the sampler stops at those
                    settings = replace(settings, stop=list(filter(tokenizer.contains_special_token, settings.stop)))
                for g in group:
                    yield (index, g, facts), Denoising(self.model, layout, guidances[g], settings, request.sample)

        for group in groups:
            for (index, g, facts), sequence in self._make_scheduler(len(group)).run(sequences(group)):
                if result := sequence.result:
                    following = sequence.answer_ids[len(result.ids) :][:1]
                    at_string = result.finish_reason == "stop" and tokenizer.end_ids.isdisjoint(following)
                    answer: Record = {"text": result.text, "finish_reason": result.finish_reason}
                    answer |= {"stop_string": at_string, "tokens": len(result.ids), **facts}
                    # WordPiece drops the space before an answer's first token, if the answer is decoded alone.
                    before, first = sequence.root.ids[: sequence.first_span.start][-1:].tolist(), result.ids[:1]
                    if tokenizer.decode([*before, *first]) == f"{tokenizer.decode(before)} {tokenizer.decode(first)}":
                        answer["follows_space"] = True
                    yield index, {g: answer | _cost_record(sequence.cost)}

    def _make_scheduler(self, guidances: int) -> Scheduler:
        """A scheduler whose default batch has room for all guidances of each prompt, so that they can share passes."""
        size, tokens = self.batch
        return Scheduler(self.model, size or default_batch_size(self.model) * guidances, tokens)

    def _matches(self, requests: dict[int, Request], scorer: Scorer) -> Iterator[tuple[int, Pair, Sequence[Match]]]:
        """For each request and guidance, whether greedy decoding gives its answer."""
        for batch in pack(requests, lambda _: 1, GREEDY_BATCH):
            pairs, scheduler = [self.pairs(requests[i])[0] for i in batch], self._make_scheduler(len(scorer.guidances))
            yield from zip(batch, pairs, greedy_matches(scheduler, pairs, scorer), strict=True)

    def _score(self, requests: dict[int, Request], scorer: Scorer) -> Iterator[Answered]:
        parts: dict[int, list[PairScores]] = {}  # for each request in progress, its finished windows

        def work() -> Iterator[tuple[tuple[int, int], Pair]]:
            for index, request in requests.items():
                parts[index], pairs = [], self.pairs(request)
                yield from (((index, len(pairs)), pair) for pair in pairs)

        def finish(index: int, matches: Sequence[Match] = ()) -> Answered:
            windows, answers = parts.pop(index), {}
            for g in range(len(scorer.guidances)):
                result = total([scores.likelihood(g) for scores in windows])
                answers[g] = {"value": result.value, "stderr": result.stderr, "tokens": result.tokens}
                cost = sum((scores.cost(g) for scores in windows), Cost())
                if matches:
                    answers[g]["greedy"] = matches[g].matched
                    cost += matches[g].cost
                answers[g] |= _cost_record(cost)
            return index, answers

        to_decode: dict[int, Request] = {}
        for scores in chain.from_iterable(scorer.score_batches(work())):
            index, windows = scores.tag
            parts[index].append(scores)
            if scores.is_greedy:
                yield finish(index, [Match(matched) for matched in scores.is_greedy])
            elif scorer.greedy:
                to_decode[index] = requests[index]
            elif len(parts[index]) == windows:
                yield finish(index)
            if len(to_decode) == GREEDY_BATCH:
                yield from (finish(i, matches) for i, _, matches in self._matches(to_decode, scorer))
                to_decode = {}
        yield from (finish(i, matches) for i, _, matches in self._matches(to_decode, scorer))
        yield from map(finish, list(parts))  # empty texts, which have no window


def _cost_record(cost: Cost) -> Record:
    return {"passes": cost.passes, "network_tokens": cost.tokens, "seconds": cost.seconds, "guided": cost.guided}


def _settings(request: Request) -> Settings:
    return Settings(chat=not isinstance(request.prompt, str), **request.settings)
