"""The one sampling loop. Sequences with any lengths and settings join and leave between its steps."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch

from acfg import seeds, unmask
from acfg.models import Model
from acfg.models.pool import Pool
from acfg.predict import predict
from acfg.sequence import Denoising
from acfg.settings import BATCH_TOKENS, CPU_BATCH_SIZE, GPU_BATCH_SIZE, check_batch

Tag = TypeVar("Tag")


class Sampler:
    def __init__(self, model: Model, batch_size: int | None = None, batch_tokens: int = BATCH_TOKENS) -> None:
        check_batch(batch_size, batch_tokens)
        self.model, self.batch_tokens = model, batch_tokens
        self.batch_size = batch_size or (CPU_BATCH_SIZE if model.device.type == "cpu" else GPU_BATCH_SIZE)
        self.running: list[Denoising] = []
        self.pool = Pool()

    def join(self, sequence: Denoising) -> bool:
        """Take `sequence` in if there is room. One that exceeds the token budget by itself runs alone."""
        tokens = sum(len(other.ids) for other in [*self.running, sequence])
        if self.running and (len(self.running) >= self.batch_size or tokens > self.batch_tokens):
            return False
        sequence.open_caches(self.pool)
        self.running.append(sequence)
        return True

    def leave(self, sequence: Denoising) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            sequence.close_caches(self.pool)

    @torch.inference_mode()
    def step(self) -> list[Denoising]:
        """Advance every running sequence by one step, and return them. Those that finish leave."""
        backbone, tokenizer, batch = self.model._backbone, self.model.tokenizer, list(self.running)
        queries = [sequence.next_query() for sequence in batch]
        predictions = [prediction for (prediction,) in predict(backbone, queries)]

        rngs = [seeds.generator(query.seed, "sampling", backbone.device) for query in queries]
        proposals = [
            unmask.propose(logits, batch[i].settings, tokenizer.mask_id, len(tokenizer), rngs[i])
            for i, _, logits in backbone.head_chunks([prediction.rows for prediction in predictions])
        ]
        fetched = iter(torch.cat(proposals).tolist())  # the one point where an exact step waits for the device

        for sequence, prediction in zip(batch, predictions, strict=True):
            rows = islice(fetched, len(sequence.holes))
            candidates = [unmask.Candidate(int(token), doubt, rank) for token, doubt, rank in rows]
            chosen = unmask.choose(candidates, sequence.quota, sequence.settings, tokenizer.end_ids)
            sequence.reveal({sequence.holes[i]: candidates[i].token for i in chosen}, prediction.passes)
            if sequence.result:
                self.leave(sequence)
        return batch

    def run(self, work: Iterable[tuple[Tag, Denoising]]) -> Iterator[tuple[Tag, Denoising]]:
        """Yield each sequence, with its tag, after each of its steps. `work` is read only as room opens up."""
        queue = iter(work)
        waiting = next(queue, None)
        tags: dict[Denoising, Tag] = {}
        while waiting or self.running:
            while waiting and self.join(waiting[1]):
                tags[waiting[1]] = waiting[0]
                waiting = next(queue, None)
            for sequence in self.step():
                yield tags[sequence], sequence
            tags = {sequence: tags[sequence] for sequence in self.running}
