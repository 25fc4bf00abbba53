"""The keys and the rough sizes that the start of a run computes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import acfg
from acfg.evals.answering import Answerer
from acfg.evals.checking import Checker
from acfg.evals.records import Keys, guidance_record
from acfg.evals.tasks.task import Request, digest
from acfg.method.options import grid

GUIDANCES = grid(["none", "static", "adaptive"], {"scale": [1, 2], "rho": [0.3], "final_scale": [None, 1]})
RECORDS = [guidance_record(each) for each in GUIDANCES]
RECORDS.append(RECORDS[-1] | {"guidance": "Mine", "source": "abc", "fingerprint": "def", "interval": [0, 0.5]})
TEXTS = st.lists(
    st.sampled_from([" ", "\n", "\n\n", "Question", " the", ".", "é", "北", "\t", "12", '"']), max_size=30
).map("".join)


@given(TEXTS, st.none() | TEXTS, st.booleans(), st.sampled_from([1, 2]), st.sampled_from([None, "int8"]))
def test_a_key_is_the_digest_of_its_fields(prompt, answer, is_chat, revision, quantize):
    manifest = {"revision": revision, "model": {"fingerprint": "f", "dtype": "float32", "quantize": quantize}}
    prompt = [{"role": "user", "content": prompt}] if is_chat else prompt
    request = Request("likelihood" if answer else "generation", prompt, {"seed": 1, "samples": 2}, answer, draws=answer)
    for record in RECORDS:
        fields = {name: record[name] for name in ("guidance", "scale", "rho", "scope", "measure", "interval")}
        fields |= {"final_scale": record["final_scale"], "model": "f", "dtype": "float32", "quantize": quantize}
        fields |= {"guidance_source": record["source"], "guidance_fingerprint": record["fingerprint"]}
        fields |= {"kind": request.kind, "prompt": prompt, "settings": request.settings, "answer": answer}
        fields |= {"revision": revision if answer else 1, "draws": answer if revision == 2 else None}
        fields |= {"greedy": False, "sample": 0, "bos": True}
        assert Keys(manifest, record).of(request) == digest({name: v for name, v in fields.items() if v is not None})


@given(TEXTS, TEXTS.filter(str.strip))
def test_a_rough_size_is_no_less_than_the_real_one(modernbert, prompt, answer):
    answerer = Answerer(modernbert)
    request = Request("likelihood", prompt, {"suffix": "."}, answer)
    assert Checker(answerer).rough_size(request)[0] >= answerer.pairs(request)[0].size


@pytest.mark.parametrize("guidance", [None, acfg.ShortContext()])
def test_shared_examples_are_tokenized_once(tiny, monkeypatch, guidance):
    encode, encoded = tiny.tokenizer.encode, []
    monkeypatch.setattr(tiny.tokenizer, "encode", lambda text: encoded.append(text) or encode(text))
    checker = Checker(Answerer(tiny))
    for question in ("One?", "Two?"):
        for answer in "AB":
            checker.sizes(Request("likelihood", f"An example\n\n{question}", {}, answer), [guidance])
    assert sorted(encoded) == ["", "A", "An example", "B", "One?", "Two?"]
