import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

import acfg
from acfg.evals.arms import by_task, expand
from acfg.evals.records import guidance_record
from acfg.evals.run import regrade
from acfg.evals.spec import Listed
from acfg.evals.store import RunFolder
from acfg.evals.tasks.building import build_tasks
from acfg.models.wrapping import CallableRunner
from reference import plain
from tests.networks import random_ids as random_ids

FAMILIES = ["llada", "dream", "llada-moe", "illada", "a2d-qwen3"]
GUIDANCES = [None, acfg.Static(1.5), acfg.Adaptive(1.5, 0.5)]


def asset(path):
    if not os.environ.get("ACFG_TEST_ASSETS"):
        pytest.skip("ACFG_TEST_ASSETS does not name the folder of conformance checkpoints and benchmark data")
    return Path(os.environ["ACFG_TEST_ASSETS"]).resolve() / path


@cache
def upstream(family):
    """A conformance checkpoint, and what its authors' code gives on it."""
    folder = asset(f"checkpoints/{family}")
    variant = "mdlm" if family == "a2d-qwen3" else None
    return acfg.load(folder, device="cpu", family=variant), json.loads((folder / "expected.json").read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle(network, mask_id, guidance, prompt_length, suffix_length=0):
    if guidance is None:
        return network
    if isinstance(guidance, acfg.Static):
        return plain.static(network, mask_id, guidance.scale, prompt_length, suffix_length)
    return plain.adaptive(network, mask_id, guidance.scale, guidance.rho)


def plain_ids(model, network, prompt, guidance, length, steps, block, suffix=()):
    predict = oracle(network, model.mask_id, guidance, len(prompt), len(suffix))
    prompt, suffix = (torch.tensor(ids, dtype=torch.long) for ids in (prompt, suffix))
    return plain.generate(predict, prompt, model.mask_id, length, steps, block, len(model.tokenizer), suffix).tolist()


def scripted(like, logits):
    """A model with the tokenizer of `like`, whose logits [n, V] are `logits(ids)`. It lists its inputs in `seen`."""
    seen = []

    def call(ids):
        seen.extend(ids.tolist())
        return torch.stack([logits(row) for row in ids])

    runner = CallableRunner(call, like.mask_id, torch.device("cpu"))
    model = acfg.Model(
        "scripted",
        runner,
        like.tokenizer,
        family="scripted",
        dtype=torch.float32,
        vocabulary=like.vocabulary,
        max_length=4096,
    )
    model.seen = seen
    return model


def reciting(like, answer, strength=None):
    """A model that ends every sequence with the ids `answer`, surest of the first unless `strength` says."""

    def logits(ids):
        rows = torch.zeros(len(ids), 272)
        sure = torch.tensor(strength) if strength else torch.linspace(20, 10, len(answer))
        rows[range(len(ids) - len(answer), len(ids)), answer] = sure
        return rows

    return scripted(like, logits)


def resolved(spec):
    """The spec's tasks, with the sampler's settings in their requests."""
    spec = replace(spec, guidances=[Listed(None, guidance_record(None))])
    return list(by_task(expand(spec, build_tasks(spec), None, lambda task: task)))


def regraded(folder, **options):
    regrade(RunFolder(folder), **options)
    return results_of(folder)


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def items_of(folder):
    return [json.loads(line) for line in (folder / "items.jsonl").read_text().splitlines()]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def counting(model, monkeypatch):
    """A list that gains the length of every pass that the model runs."""
    trunk, lengths = model.runner.trunk, []

    def counted(passes):
        lengths.extend(len(work.ids) for work in passes)
        return trunk(passes)

    monkeypatch.setattr(model.runner, "trunk", counted)
    return lengths


@contextmanager
def running(*arguments, **options):
    """`python -m ...` in a process of its own, with one thread. It is ended on leaving."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | options.pop("env", {})
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], env=environment, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def cramped(model, monkeypatch, tokens):
    trunk = model.runner.trunk

    def limited(passes):
        if sum(len(work.ids) for work in passes) > tokens:
            torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error
        return trunk(passes)

    monkeypatch.setattr(model.runner, "trunk", limited)


def recording_through(wrap):
    """A replacement for `RunFolder.recording`, which saves each answer through `wrap(save)`."""
    recording = RunFolder.recording

    @contextmanager
    def wrapped(folder, environment):
        with recording(folder, environment) as (name, save):
            yield name, wrap(save)

    return wrapped


def likelihoods_by_guidance(scorer, pairs):
    """For each tag, the pair's likelihood under each of the scorer's guidances."""
    finished = [scores for batch in scorer.score_batches(pairs) for scores in batch]
    return {scores.tag: list(map(scores.likelihood, range(len(scorer.guidances)))) for scores in finished}
