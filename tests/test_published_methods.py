"""The published methods in examples/, each against its formula on the plain network."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import acfg
from reference import plain
from tests.support import random_ids

EXAMPLES = Path(__file__).parent.parent / "examples"
AdaCAD = runpy.run_path(str(EXAMPLES / "adacad.py"))["AdaCAD"]
ARAM = runpy.run_path(str(EXAMPLES / "aram.py"))["ARAM"]
FoCore = runpy.run_path(str(EXAMPLES / "focore.py"))["FoCore"]
InstructiveDecoding = runpy.run_path(str(EXAMPLES / "instructive_decoding.py"))["InstructiveDecoding"]

MASK, KEEP = 257, 4
ROWS = [{"prompt": f"{passage}Why?", "context": passage} for passage in ("It rains on the plain. ", "So. ", "1 + 1 ")]
SHAPE = {"length": 6, "steps": 4, "block": 3}


def prompts_of(model):
    assert not model.tokenizer.prefix
    return [model.tokenizer.encode(row["prompt"]) for row in ROWS]


def adacad(network, start):
    def guided(x):
        cut = max(start - KEEP, 0)
        logits, weak = network(x), network(x[cut:])[start - cut :]
        for i, without in enumerate(weak, start):
            p, q = logits[i].softmax(-1), without.softmax(-1)
            alpha = sum(F.kl_div(((p + q) / 2).log(), each, reduction="sum") for each in (p, q)) / 2
            logits[i] = (1 + alpha) * logits[i] - alpha * without
        return logits

    return guided


def aram(network, start):
    def guided(x):
        logits, prior = network(x), torch.cat([network(x)[: start - KEEP], network(x[start - KEEP :])])
        for i in range(start, len(x)):
            p, q = (torch.distributions.Categorical(logits=each[i]) for each in (logits, prior))
            signal = torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
            logits[i] = prior[i] + 3 * torch.tanh(0.5 * signal / (p.entropy() + 1e-6)) * (logits[i] - prior[i])
        return logits

    return guided


def instructive(network, start):
    size = max(start - KEEP, 0)
    left = torch.randperm(size, generator=torch.Generator().manual_seed(0))[: size * 6 // 10]

    def guided(x):
        logits = network(x)
        logits[start:] -= 0.3 * network(torch.cat([x[left], x[size:]]))[start - len(x) :]
        return logits

    return guided


each_method = pytest.mark.parametrize(
    ("guidance", "formula"),
    [(AdaCAD(), adacad), (InstructiveDecoding(keep=KEEP), instructive), (ARAM(3), aram)],
    ids=["adacad", "instructive", "aram"],
)


@each_method
def test_generation_equals_the_formula(tiny, plain_tiny, guidance, formula):
    found = [result.ids for result in acfg.generate(tiny, ROWS, guidance, stop_at_eos=False, **SHAPE)]
    for prompt, ids in zip(prompts_of(tiny), found, strict=True):
        expected = plain.generate(formula(plain_tiny, len(prompt)), torch.tensor(prompt), MASK, known_ids=260, **SHAPE)
        assert ids == expected.tolist()
    assert found != [result.ids for result in acfg.generate(tiny, ROWS, None, stop_at_eos=False, **SHAPE)]


@each_method
def test_exact_likelihood_equals_the_formula(tiny, plain_tiny, guidance, formula):
    answer = random_ids(3)
    results = acfg.loglikelihood(tiny, [row | {"answer": answer} for row in ROWS], guidance)
    expected = [
        plain.exact_bound(formula(plain_tiny, len(prompt)), torch.tensor(prompt), torch.tensor(answer), MASK)
        for prompt in prompts_of(tiny)
    ]
    assert [result.value for result in results] == pytest.approx(expected, abs=1e-3)


@each_method
def test_a_token_that_the_model_rules_out_stays_out(guidance, formula):
    cond, weak = torch.tensor([[[1.0, 0.0, -torch.inf]], [[0.0, 2.0, -torch.inf]]])
    assert guidance.mix(cond, weak, guidance.scale).isneginf().tolist() == [[False, False, True]]


@pytest.mark.parametrize("batch_size", [1, 8])
def test_focore_equals_its_equations(tiny, plain_tiny, batch_size):
    def focore(start):
        last, scores = [], torch.zeros(6)

        def guided(x):
            logits = plain_tiny(x)
            last.append(logits[start:].softmax(-1))
            for i, (p, q) in enumerate(zip(last[-1], last[-2:][0], strict=True)):
                top = p.topk(20).indices
                middle = (p[top] + q[top]) / 2
                change = sum((each[top] * (each[top] / middle).log()).sum() for each in (p, q)) / 2
                scores[i] = 0.9 * scores[i] + 0.1 * change
            unmasked = sorted((i for i in range(6) if x[start + i] != MASK), key=lambda i: -scores[i])
            weak = plain_tiny(x.index_fill(0, start + torch.tensor(unmasked[:2], dtype=torch.long), MASK))
            return logits + 3 * (logits - weak)

        return guided

    options = {"length": 6, "block": 3, "stop_at_eos": False, "batch_size": batch_size}
    found = [result.ids for result in acfg.generate(tiny, ROWS, FoCore(3, count=2, top=20), **options)]
    expected = [plain.generate(focore(len(p)), torch.tensor(p), MASK, 6, 6, 3, 260).tolist() for p in prompts_of(tiny)]
    assert found == expected != [result.ids for result in acfg.generate(tiny, ROWS, None, **options)]
