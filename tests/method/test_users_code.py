"""What a user's class may do, and what is refused."""

import copy
import pickle
import random
import sys
from contextlib import nullcontext
from types import MappingProxyType

import pytest
import torch

import acfg
from acfg.method.options import grid, options_of

PROMPT, PAIRS = "A prompt that is long enough", [("A prompt that is long enough", " an answer")]


def ids_under(model, guidance):
    return acfg.generate(model, PROMPT, guidance, length=6, stop_at_eos=False)[0].ids


class Stride(acfg.Guidance):
    def __init__(self, stride=2, scale=3):
        self.stride, self.scale = stride, scale

    def hide(self, view):
        return view.visible[:: self.stride]


def test_copies_keep_their_options():
    guidance = Stride(5)
    for other in (copy.deepcopy(guidance), pickle.loads(pickle.dumps(guidance))):
        assert options_of(other) == options_of(guidance) and vars(other) == vars(guidance)


HELPERS = {
    "helper.py": "import helper",
    "helper/__init__.py": "import helper",
    "lib/deep/helper.py": "from lib.deep import helper",
    "src/helper.py": "import os, sys; sys.path.insert(0, os.path.dirname(__file__) + '/src'); import helper",
}


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("is_late", [False, True])
def test_each_file_gets_the_helper_beside_it(tiny, tmp_path, monkeypatch, helper, is_late):
    top, inner = ("", HELPERS[helper]) if is_late else (HELPERS[helper], "pass")
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, stride in (("A", 2), ("B", 5)):
        (tmp_path / name / helper).parent.mkdir(parents=True)
        (tmp_path / name / helper).write_text(f"STRIDE = {stride}")
        body = f"    def hide(self, view):\n        {inner}\n        return view.visible[:: helper.STRIDE]\n"
        (tmp_path / name / "g.py").write_text(f"import acfg\n{top}\nclass {name}(acfg.Guidance):\n{body}")
    guidances = grid([f"{tmp_path}/A/g.py:A", f"{tmp_path}/B/g.py:B"], {"scale": [3]})
    found = [acfg.loglikelihood(tiny, PAIRS, guidance, samples=2)[0].value for guidance in guidances * 2]
    expected = [acfg.loglikelihood(tiny, PAIRS, Stride(stride), samples=2)[0].value for stride in (2, 5)]
    assert found == pytest.approx(expected * 2) and expected[0] != pytest.approx(expected[1])


def count_in_a_helper(guidance):
    guidance.counts["calls"] += 1
    return guidance.counts["calls"]


@pytest.mark.parametrize(
    ("draw", "is_state"),
    [
        (lambda self, view: self.python.randrange(9), True),
        (lambda self, view: int(torch.randint(9, (), generator=self.torch)), True),
        (lambda self, view: count_in_a_helper(self), True),
        (lambda self, view: self.progress.append(1) or len(self.progress), True),
        (lambda self, view: self.progress.append(view.progress) or count_in_a_helper(self) * 0, False),
        (lambda self, view: self.counts.setdefault(len(view.visible), len(view.visible) % 3), False),
    ],
)
def test_state_on_the_object_is_refused_only_if_it_changes_the_result(tiny, draw, is_state):
    class Keeping(acfg.Guidance):
        def __init__(self):
            self.python, self.torch, self.counts, self.progress = random.Random(0), torch.Generator(), {"calls": 0}, []

        def hide(self, view):
            return view.visible[: 1 + draw(self, view)]

    with pytest.raises(ValueError, match=r"keep state in view\.state") if is_state else nullcontext():
        assert ids_under(tiny, Keeping())


def test_a_class_may_count_and_log_but_not_read_what_it_counted(tiny):
    class Logging(Stride):
        calls, log = 0, []

        def hide(self, view):
            self.calls += 1
            self.log.append(view.progress)
            return super().hide(view)

    class Scheduled(Logging):
        def hide(self, view):
            return super().hide(view)[: self.calls]

    assert ids_under(tiny, logging := Logging()) == ids_under(tiny, Stride()) and logging.calls == len(logging.log) == 6
    with pytest.raises(ValueError, match="keeps state on itself"):
        ids_under(tiny, Scheduled())


@pytest.mark.parametrize("form", [tuple, lambda messages: [MappingProxyType(each) for each in messages]])
def test_a_negative_prompt_takes_any_sequence_of_messages(tiny_chat, form):
    messages = [{"role": "user", "content": "No"}]
    assert ids_under(tiny_chat, acfg.NegativePrompt(form(messages), 3)) == ids_under(
        tiny_chat, acfg.NegativePrompt(messages, 3)
    )


def test_a_grid_above_the_limit_is_refused_before_it_is_built():
    values = torch.linspace(0, 1, 1000).tolist()
    with pytest.raises(ValueError, match="1,000,000 settings, and acfg's limit is 10,000"):
        grid(["adaptive"], {"scale": values, "rho": values})


def test_sampling_equal_prompts_warns_and_suggests_n(tiny, caplog):
    acfg.generate(tiny, [PROMPT] * 2, length=2)
    acfg.generate(tiny, [PROMPT, "Another"], length=2, temperature=1, n=2)
    assert not caplog.text
    acfg.generate(tiny, [PROMPT] * 2, length=2, temperature=1)
    assert "give it once, with n" in caplog.text
