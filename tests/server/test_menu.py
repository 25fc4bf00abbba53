"""A request can choose among the guidances and weak models given to `acfg serve`, but can load nothing."""

import pytest

import acfg
from tests.server.test_server import serving

OWN = """
import acfg

class Stride(acfg.Guidance):
    def __init__(self, stride=2, side="left"):
        self.stride, self.side = stride, side

    def hide(self, view):
        return (view.visible if self.side == "left" else view.visible.flip(0))[:: self.stride]

class Unnamed(Stride):
    pass
"""
PROMPT = "A prompt that is long enough"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "own.py").write_text(OWN)
    return path


@pytest.fixture(scope="module")
def server(tiny, weak_folder, own):
    flags = ["--guidance", f"adaptive,{own}:Stride", "--option", "side=left,right", "--weak-model", weak_folder]
    with serving(tiny, *flags, "--scale", 3, "--length", 8, "--max-prompt-tokens", 99) as started:
        yield started


def test_each_choice_gives_what_python_gives(server, tiny, weak_folder):
    exec(OWN, namespace := {})
    own, weak = namespace["Stride"](3, "right"), acfg.load(weak_folder, device="cpu")
    own.scale = 3
    texts = set()
    for fields, guidance in [
        ({"plausibility": 0.5}, acfg.Adaptive(3, plausibility=0.5)),
        ({"guidance": "short", "keep": 2}, acfg.ShortContext(3, 2)),
        ({"guidance": "negative", "negative_prompt": "No"}, acfg.NegativePrompt("No", 3)),
        ({"guidance": "model"}, acfg.WeakModel(weak, 3)),
        ({"guidance": "model", "weak_model": str(weak_folder), "scale": 1}, acfg.WeakModel(weak, 1)),
        ({"guidance": "Stride", "options": {"stride": 3, "side": "right"}}, own),
    ]:
        texts.add(text := server.ask("/v1/completions", {"prompt": PROMPT} | fields)[1]["choices"][0]["text"])
        assert text == acfg.generate(tiny, PROMPT, guidance, length=8)[0].text
        (scored,) = server.ask("/v1/score", {"context": PROMPT, "choices": ["ab"]} | fields)[1]["data"]
        assert scored["value"] == pytest.approx(acfg.loglikelihood(tiny, [(PROMPT, "ab")], guidance)[0].value, abs=1e-4)
    assert len(texts) == 6


def test_a_request_cannot_load_a_file_module_or_model(server, own, tiny_folder, tmp_path):
    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for fields, param in [
        ({"guidance": f"{tmp_path / 'other.py'}:Any"}, "guidance"),
        ({"guidance": f"{own}:Stride"}, "guidance"),
        ({"guidance": "Unnamed"}, "guidance"),
        ({"guidance": "acfg:Adaptive"}, "guidance"),
        ({"guidance": "model", "weak_model": str(tiny_folder)}, "weak_model"),
        ({"guidance": "model", "options": {"model": str(tiny_folder)}}, "options"),
        ({"guidance": "Stride", "options": {"side": "some/file"}}, "options"),
        ({"guidance": "negative"}, "negative_prompt"),
        ({"guidance": "negative", "negative_prompt": "x" * 100}, "negative_prompt"),
        ({"guidance": "negative", "negative_prompt": [10**6]}, "negative_prompt"),
    ]:
        status, reply = server.ask("/v1/completions", {"prompt": PROMPT} | fields)
        assert (status, reply["error"]["param"]) == (400, param), fields
    assert not (tmp_path / "ran").exists()


def test_a_guidance_that_fails_harms_no_other_request(server):
    long = server.send("/v1/completions", {"prompt": PROMPT, "max_tokens": 200, "stop_at_eos": False, "stream": True})
    stream = long.getresponse()
    status, reply = server.ask("/v1/completions", {"prompt": PROMPT, "guidance": "Stride", "options": {"stride": 0}})
    assert (status, reply["error"]["param"]) == (400, "options") and "Stride failed" in reply["error"]["message"]
    assert stream.read().endswith(b"data: [DONE]\n\n")
