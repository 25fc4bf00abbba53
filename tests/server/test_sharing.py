"""Steps are shared between requests. These count steps, and time nothing."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import acfg
from acfg.sampling.prompts import make_layout
from acfg.sampling.sequence import Denoising
from acfg.server.engine import FairScheduler
from acfg.settings import Settings


class Requests:
    def __init__(self, model, **batch):
        self.model, self.owners = model, {}
        self.sampler = FairScheduler(model, self.owners.__getitem__, **batch)

    def add(self, name, n, **options):
        checked = Settings(temperature=1.0, stop_at_eos=False, chat=False, **options)
        layout = make_layout(self.model, name, checked)
        sequences = [Denoising(self.model, layout, acfg.Adaptive(), checked, sample) for sample in range(n)]
        self.owners.update(dict.fromkeys(sequences, name))
        self.sampler.waiting.extend(sequences)
        return sequences


def test_a_new_request_gets_as_much_compute_as_one_for_32_answers(tiny):
    requests, steps = Requests(tiny, batch_size=8), Counter()
    requests.add("many", 32, length=50)
    assert len(requests.sampler.step()) == 8
    (short,) = requests.add("short", 1, length=32)
    while not short.result:
        steps.update(requests.owners[sequence] for sequence in requests.sampler.step())
    assert steps["short"] == 32 and steps["many"] * 54 == pytest.approx(32 * 37, rel=0.3)  # times their lengths
    assert len(requests.sampler.step()) == 8


@pytest.mark.parametrize("batch", [{"batch_size": 1}, {"batch_size": 2}, {"batch_tokens": 30}], ids=str)
def test_a_new_request_starts_soon_even_when_slots_are_few(tiny, batch):
    requests = Requests(tiny, **batch)
    many = requests.add("many", 16, length=4) + requests.add(
        "a prompt that is longer than a step's tokens", 16, length=4
    )
    requests.sampler.step()
    (short,) = requests.add("short", 1, length=4)
    while not short.result:
        requests.sampler.step()
    assert sum(sequence.steps for sequence in many) <= 20  # a whole request is 64


def test_single_requests_step_together(tiny):
    requests = Requests(tiny, batch_size=8)
    for count, name in enumerate("abcdefghij", 1):
        requests.add(name, 1, length=20)
        assert len(requests.sampler.step()) == min(count, 8)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3)), min_size=1, max_size=4), st.integers(1, 4))
def test_sharing_respects_the_batch_size_and_changes_no_answer(tiny, arrivals, batch_size):
    requests, options, asked = Requests(tiny, batch_size=batch_size), {"length": 3, "cache": "dual"}, {}

    def step():
        if requests.sampler.running or requests.sampler.waiting:
            assert 1 <= len(requests.sampler.step()) <= batch_size
            return True

    for i, (n, pause) in enumerate(arrivals):
        asked[f"request {i}"] = requests.add(f"request {i}", n, **options)
        for _ in range(pause):
            step()
    while step():
        continue
    for name, sequences in asked.items():
        alone = acfg.generate(tiny, name, temperature=1.0, stop_at_eos=False, n=len(sequences), **options)
        assert [sequence.result for sequence in sequences] == alone
