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
InstructiveDecoding = runpy.run_path(str(EXAMPLES / "instructive_decoding.py"))["InstructiveDecoding"]

MASK, KEEP = 257, 4
PROMPTS = [random_ids(n, seed=n) for n in (24, 3, 11)]  # the second has nothing to cut
SHAPE = {"length": 6, "steps": 4, "block": 3}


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
        logits, prior = network(x), network(x.masked_fill(torch.arange(len(x)) < start - KEEP, MASK))
        for i in range(start, len(x)) if start > KEEP else ():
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
    [(AdaCAD(keep=KEEP), adacad), (InstructiveDecoding(keep=KEEP), instructive), (ARAM(3, keep=KEEP), aram)],
    ids=["adacad", "instructive", "aram"],
)


@each_method
def test_generation_equals_the_formula(tiny, plain_tiny, guidance, formula):
    found = [result.ids for result in acfg.generate(tiny, PROMPTS, guidance, stop_at_eos=False, **SHAPE)]
    for prompt, ids in zip(PROMPTS, found, strict=True):
        expected = plain.generate(formula(plain_tiny, len(prompt)), torch.tensor(prompt), MASK, known_ids=260, **SHAPE)
        assert ids == expected.tolist()
    assert found != [result.ids for result in acfg.generate(tiny, PROMPTS, None, stop_at_eos=False, **SHAPE)]


@each_method
def test_exact_likelihood_equals_the_formula(tiny, plain_tiny, guidance, formula):
    answer = random_ids(3)
    results = acfg.loglikelihood(tiny, [(prompt, answer) for prompt in PROMPTS], guidance)
    expected = [
        plain.exact_bound(formula(plain_tiny, len(prompt)), torch.tensor(prompt), torch.tensor(answer), MASK)
        for prompt in PROMPTS
    ]
    assert [result.value for result in results] == pytest.approx(expected, abs=1e-3)


@each_method
def test_a_token_that_the_model_rules_out_stays_out(guidance, formula):
    cond, weak = torch.tensor([[[1.0, 0.0, -torch.inf]], [[0.0, 2.0, -torch.inf]]])
    assert guidance.mix(cond, weak, guidance.scale).isneginf().tolist() == [[False, False, True]]
