"""Open-ended tasks: prompts without answers. Repetitive text has a low perplexity, so variety is scored too."""

import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any

from acfg.errors import SettingError, log
from acfg.evals.spec import Spec, is_user_metric, without
from acfg.evals.tasks.task import JUDGE_METRIC, Answers, Item, Metric, Request, Score, Task, digest
from acfg.settings import MAX_SAMPLES
from acfg.util.fingerprint import digest_of
from acfg.util.rows import Row, checked_prompts, matching_names, prompt_field, readable_fields, unused_columns

WINDOW = 1024  # tokens, or the model's context if that is shorter
PRESET = {"length": 64}


class Judge:
    """A causal language model that scores text. It is loaded on first use, so that a dry run needs no weights."""

    def __init__(self, name: str, device: Any = "auto") -> None:
        self.name, self.device = name, device
        self.losses: dict[tuple[str, str], tuple[float, int]] = {}  # cached: tuning grades a text more than once

    @cached_property
    def identity(self) -> str:
        """Its name. For a folder, which can be trained further or moved, a digest of its files."""
        files = [path for ending in ("json", "safetensors") for path in sorted(Path(self.name).glob(f"*.{ending}"))]
        return digest([digest_of(str(path)) for path in files]) if files else self.name

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from acfg.models.hardware import choose_device

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(self.name, use_safetensors=True, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(f"the judge {self.name} cannot be loaded: {str(error).splitlines()[0]:.300}") from None
        device = choose_device(self.device)
        model = model.to(device, model.dtype if device.type == "cuda" else torch.float32).eval()
        log.warning("the judge %s runs on %s", self.name, device)
        with torch.inference_mode():  # transformers also loads encoders, so check that attention is causal
            one, other = (model(torch.tensor([[5, last]], device=device)).logits[0, 0] for last in (6, 7))
        if not torch.allclose(one, other, atol=1e-2, rtol=1e-2) or tokenizer.eos_token_id is None:
            raise ValueError(f"the judge {self.name} is not a left-to-right language model, such as gpt2")
        return model, tokenizer

    def encode(self, text: str) -> list[int]:
        return self.loaded[1].encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def loss(self, prompt: str, text: str) -> tuple[float, int]:
        """The negative log-likelihood of the text after the prompt, in nats, and its number of tokens."""
        if (prompt, text) not in self.losses:
            _, tokenizer = self.loaded
            first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            context, ids = [first, *self.encode(prompt)], [first, *self.encode(prompt + text)]
            start = len(commonprefix([context, ids]))  # noqa: RUF071 (not paths)
            if start == len(ids):  # an empty text is scored as the end token
                ids.append(tokenizer.eos_token_id)
            self.losses[prompt, text] = self._summed_loss(ids, start), len(ids) - start
        return self.losses[prompt, text]

    def _summed_loss(self, ids: list[int], start: int) -> float:
        """The negative log-likelihood of ids[start:]. After the first window, at least half of each one is context."""
        import torch

        model, _ = self.loaded
        window, total = min(getattr(model.config, "max_position_embeddings", WINDOW), WINDOW), 0.0
        while start < len(ids):
            stop = min(max(start + window // 2, window), len(ids))
            window_ids = torch.tensor(ids[max(stop - window, 0) : stop], device=model.device)
            with torch.inference_mode():  # row i - 1 predicts position i
                logits = model(window_ids[None]).logits[0, start - stop - 1 : -1].float()
            total += float(torch.nn.functional.cross_entropy(logits, window_ids[start - stop :], reduction="sum"))
            start = stop
        return total


def why_not_open_ended(rows: list[Row], spec: Spec) -> str | None:
    """Why these rows of prompts cannot be an open-ended task, or None if they can."""
    if any(matching_names(row.fields, "answer") for row in rows):
        return "some rows have an answer"
    # Another column may hold answers under a wrong name. A judge or a metric function shows that none are expected.
    has_other_columns = set(unused_columns(rows, [""] * len(rows))) - {"context"}
    if has_other_columns and not (spec.judge or is_user_metric(spec.metric)):
        return "name a --judge, or keep only the prompts"
    return None


class OpenEnded(Task):
    kind = "open"

    def __init__(self, entry: str, rows: list[Row], spec: Spec, judge: Judge | None) -> None:
        self.name, self.source = (entry, "rows in memory") if entry in spec.rows else (Path(entry).stem, entry)
        self.judge, self.shots, self.sizes = judge, 0, {None: len(rows)}
        self.remark = "; it has no answers, so it is open-ended" + ("" if judge else ". For perplexity, name a --judge")
        if spec.shots:
            raise SettingError(f"{self.name} has no answers for few-shot examples: set shots to 0", "shots")
        self.unused = unused_columns(rows, prompts := checked_prompts(rows))
        settings, self.items = PRESET | {"seed": spec.seed}, []
        kept, seen = spec.indices_within_limit(len(rows)), Counter[str]()
        for i, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
            question = prompt if isinstance(prompt, str) else json.dumps(prompt)
            # Each repeat of a prompt is another sample, apart from those that `n` asks for.
            sample = seen[question] * MAX_SAMPLES
            seen[question] += 1
            if i in kept:
                request = Request("generation", spec.framed(prompt), settings, sample=sample, row=readable_fields(row))
                extras = without(row.fields, [prompt_field(row)])
                self.items.append(Item(str(i + 1), [request], "", question, fields=extras))

    def grade(self, answers: Answers) -> list[list[Score]]:
        pairs = zip(self.items, answers, strict=True)
        return [self._scores(item.requests[0].prompt, answer) for item, (answer,) in pairs]

    def _scores(self, prompt: Any, answer: dict[str, Any]) -> list[Score]:
        text = " " * answer.get("follows_space", False) + answer["text"]
        values: dict[str, Any] = {}
        tokens: Sequence[Hashable] = re.findall(r"\w+|\S", text)
        if self.judge and answer.get("is_placeholder"):  # only the metric names are wanted, so load no weights
            values = {"gen_ppl": (0, 1), JUDGE_METRIC: 0}
        elif self.judge:
            if not isinstance(prompt, str):
                prompt = "".join(f"{message.get('content') or ''}\n\n" for message in prompt)
            loss, count = self.judge.loss(prompt, text)
            values, tokens = {"gen_ppl": (loss, count), JUDGE_METRIC: loss / count}, self.judge.encode(text)
        frequencies, pairs = [count / len(tokens) for count in Counter(tokens).values()], list(pairwise(tokens))
        values["entropy"] = sum(p * math.log(1 / p) for p in frequencies)
        values["repetition"] = 1 - len(set(pairs)) / len(pairs) if pairs else 0
        return [Score(name, value, has_key=False) for name, value in values.items()]

    def metric(self, name: str) -> Metric:
        aggregate = perplexity if name == "gen_ppl" else None
        grader = self.judge.identity if self.judge else ""  # its tokenizer counts for variety too
        return Metric(aggregate, name not in ("gen_ppl", JUDGE_METRIC, "repetition"), grader)


def perplexity(losses: list[tuple[float, int]]) -> float:
    return math.exp(sum(loss for loss, _ in losses) / sum(tokens for _, tokens in losses))
