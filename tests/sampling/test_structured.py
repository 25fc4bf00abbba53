"""Structured output: every answer matches, on random weights, in any order."""

import json
import re
from decimal import Decimal
from itertools import product

import jsonschema
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import acfg
from acfg.constraints import constraint
from acfg.constraints.automaton import compile_automaton
from acfg.constraints.patterns import numbers
from acfg.models.tokenizer import Tokenizer
from tests.support import FAMILIES, asset, counting, scripted

RANDOM = {"temperature": 1, "order": "random"}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 18, "maximum": 120}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
NODE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}
COMPILE = constraint._compile


@pytest.fixture(autouse=True, scope="module")
def in_this_process():
    """Starting a process for each of hundreds of schemas would take minutes."""

    def compile_here(*arguments):
        try:
            return compile_automaton(*arguments)
        except ValueError as error:
            return str(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constraint, "_compile", compile_here)
        yield


def assert_valid(results, schema):
    draft = jsonschema.validators.validator_for(schema)
    for result in results:
        draft(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER).validate(json.loads(result.text))
        assert result.finish_reason == "stop"


def shortest(model, **options):
    with pytest.raises(ValueError, match="too short") as caught:
        acfg.generate(model, "a", length=1, **options)
    return int(re.search(r"takes (\d+) tokens", str(caught.value))[1])


def accepts(model, text, **options):
    compiled = constraint.constraint_for(model, acfg.settings.Settings(**options).constraint)
    return compiled.can_match([*model.tokenizer.encode(text), min(model.tokenizer.end_ids)])


def test_real_schemas_run_or_are_refused_by_name(tiny):
    lines = asset("data/jsonschemabench/schemas.jsonl").read_text("utf-8").splitlines()
    refused = []
    for schema in (json.loads(line)["schema"] for line in lines):
        try:
            constraint.constraint_for(tiny, ("json_schema", json.dumps(schema)))
        except ValueError as error:
            refused.append(str(error))
            assert re.search("keyword|format|Of |Length|valid schema|too large|\\$ref", str(error))
            continue
        length = shortest(tiny, json_schema=schema) + 24
        assert_valid(acfg.generate(tiny, "a", None, json_schema=schema, length=length, steps=2, **RANDOM), schema)
    print(*refused, sep="\n")
    assert len(lines) == 198 and len(refused) <= 19


ATOMS = st.sampled_from(
    ["a", "é", "雪", "🙂", " ", r"\d", r"\w", r"\W", r"\S", r"[^\w]", "[b-f]", "[^a]", ".", r"\.", '"', "\n"]
)
PATTERNS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "+?", "{2}", "{1,3}"])),
    ),
    max_leaves=5,
)


@given(PATTERNS, st.integers(1, 4))
def test_generated_patterns_match_alone_and_in_a_schema(tiny, pattern, steps):
    options = {"n": 2, "length": 80, "steps": steps, **RANDOM}
    for result in acfg.generate(tiny, "a", None, regex=pattern, **options):
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"
    schema = {"type": "string", "pattern": f"^{pattern}"}
    assert_valid(acfg.generate(tiny, "a", None, json_schema=schema, **options), schema)


@pytest.mark.parametrize("pattern", ["a|ab|abc", "(a|b)*?c?", "^a{2,3}$|^b$", "(?s)a.b", "[^a]+", ""])
def test_a_pattern_accepts_exactly_what_python_does(tiny, pattern):
    for text in ("".join(chars) for size in range(4) for chars in product("abc\n", repeat=size)):
        assert accepts(tiny, text, regex=pattern) == bool(re.fullmatch(pattern, text)), text


def test_the_allowed_tokens_are_those_of_some_match(tiny):
    pattern, (a, b), end = (
        "(ab)+|ba?",
        tiny.tokenizer.encode("a") + tiny.tokenizer.encode("b"),
        min(tiny.tokenizer.end_ids),
    )
    compiled = constraint.constraint_for(tiny, ("regex", pattern))
    texts = ["ab", "abab", "b", "ba"]
    fillings = [[{"a": a, "b": b}[char] for char in text] + [end] * (5 - len(text)) for text in texts]
    for ids in product([a, b, end, tiny.mask_id], repeat=5):
        forbidden = compiled.forbidden_tokens(compiled.forbidden_classes(ids), tiny.device)
        for at in range(5):
            others = [i for i in range(5) if i != at and ids[i] != tiny.mask_id]
            expected = {each[at] for each in fillings if all(each[i] == ids[i] for i in others)}
            assert {token for token in (a, b, end) if not forbidden[at, token]} == expected


@given(st.integers(-1200, 1200), st.integers(0, 1500), st.booleans(), st.booleans())
def test_bounds_accept_exactly_the_numbers_between_them(low, width, is_low_open, is_high_open):
    pattern = re.compile("|".join(numbers([(low / 10, is_low_open)], [((low + width) / 10, is_high_open)], 1)) or "x")
    for units in range(low - 120, low + width + 120):
        is_inside = low + is_low_open <= units <= low + width - is_high_open
        for text in {f"{Decimal(units) / 10:.1f}", str(Decimal(units) / 10)}:
            assert bool(pattern.fullmatch(text)) == is_inside, text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": 3, "exclusiveMaximum": 12}, [3, 11], [2, 12, 3.5]),
        ({"type": "number", "exclusiveMinimum": 0}, [0.001, 12345], [0, -1]),
        ({"type": ["string", "null"], "maxLength": 2}, [None, "", 'é"'], ["abc", 1]),
        ({"type": "string", "enum": ["a.", 'q"', 1], "minLength": 2}, ["a.", 'q"'], ["ab", 1]),
        ({"type": "string", "pattern": "^ab|c$"}, ["abx", "xc"], ["xab", "cx"]),
        ({"type": "string", "format": "date"}, ["2024-02-29", "2023-12-31"], ["2023-02-29", "2023-04-31"]),
        ({"type": "array", "items": {"type": "null"}, "minItems": 1, "maxItems": 2}, [[None] * 2], [[], [None] * 3]),
        ({"type": "array", "maxItems": 0}, [[]], [[1]]),
        ({"type": "array", "maxItems": 1}, [[], [1]], [[1, 2]]),
        ({"prefixItems": [{"type": "null"}, {"const": 1}]}, [[None, 1]], [[1, None]]),
        (
            {"properties": {'a"(': {"const": 1}, "no": False}, "required": ["b"]},
            [{'a"(': 1, "b": [2]}],
            [{}, {"no": 1}],
        ),
        ({"properties": {"a": {"const": 1}, "b": {"const": 2}}}, [{}, {"b": 2}, {"a": 1, "b": 2}], [{"a": 2}]),
        ({"type": "object", "additionalProperties": {"type": "null"}}, [{"x": None, "y": None}], [{"x": 1}]),
        ({"type": "object", "additionalProperties": False}, [{}], [{"x": 1}]),
        ({"type": "object"}, [{"a": [{"b": 1}], "c": "d"}], [[], {"a": [[[1]]]}]),
        ({"oneOf": [{"type": "null"}, {"type": "integer"}]}, [None, 1], ["a"]),
        ({"allOf": [{"type": "integer"}, {"minimum": 5}], "title": "T", "x-note": 1}, [5], [4]),
        ({"type": "string", "maxLength": 2.0}, ["ab"], ["abc"]),
        ({"type": "string", "pattern": "^x[a-z]+$", "minLength": 3, "maxLength": 4}, ["xab", "xabc"], ["xa", "xabcd"]),
        ({"format": "uri", "minLength": 1, "maxLength": 2083}, ["https://my-site.example.org/a/b?c=1#d"], ["a b"]),
        ({"format": "email", "maxLength": 254}, ["anna.lee@mail.example.com"], ["a@b", "a" * 300 + "@b.com"]),
        ({"oneOf": [{"type": "object", "properties": {"k": {"const": k}}} for k in "ab"]}, [{"k": "a"}], [{}]),
        ({"allOf": [{"properties": {k: {"const": 1}}} for k in "ab"]}, [{"a": 1, "b": 1}], [{"b": 2}]),
        (NODE, [{"kids": [{"kids": [{"kids": []}]}]}], [{"kids": [{}]}]),
    ],
)
def test_keywords_are_enforced(tiny, schema, good, bad):
    verdicts = [accepts(tiny, json.dumps(value, ensure_ascii=False), json_schema=schema) for value in good + bad]
    assert verdicts == [True] * len(good) + [False] * len(bad)
    assert_valid(acfg.generate(tiny, "a", None, json_schema=schema, length=30, steps=3, n=4, **RANDOM), schema)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"not": {"type": "null"}}}, "keyword not"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "keyword uniqueItems"),
        ({"json_schema": {"type": "integer", "multipleOf": 2}}, "keyword multipleOf"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "pattern": "a+", "maxLength": 3}}, "maxLength"),
        ({"json_schema": {"type": "string", "pattern": r"^a\$", "maxLength": 3}}, "maxLength"),
        ({"json_schema": {"allOf": [{"enum": [2, 1]}, {"enum": [2, True]}]}}, "allOf"),
        ({"json_schema": {"$schema": "http://json-schema.org/draft-03/schema#"}}, "draft 3"),
        ({"json_schema": {"items": {"$id": "a", "$defs": {}}}}, "keyword .id"),
        ({"json_schema": {"type": "string", "format": "topic"}}, "format 'topic'"),
        ({"json_schema": {"$ref": "other.json"}}, "none is fetched"),
        ({"json_schema": {"type": "text"}}, "no valid schema"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "no value matches"),
        ({"json_schema": [1]}, "must be a dict"),
        ({"regex": r"(a)\1"}, "back-reference"),
        ({"regex": "a(?=b)"}, "look-ahead"),
        ({"regex": "(?i)a"}, "flag"),
        ({"regex": "("}, "not valid"),
        ({"regex": "a" * 100_001}, "limit is 100,000"),
        ({"regex": r"\d{9}", "length": 9}, "takes 10 tokens"),
        ({"regex": "a", "json_schema": {}}, "give one of"),
        ({"regex": "a", "stop_at_eos": False}, "needs stop_at_eos"),
        ({"regex": "a", "infill": True}, "does not apply to infill"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_run(tiny, monkeypatch, options, cause):
    calls = counting(tiny, monkeypatch)
    with pytest.raises(ValueError, match=cause):
        acfg.generate(tiny, "a", **options)
    assert not calls


def test_reasoning_that_the_prompt_opens_is_refused(tiny):
    with pytest.raises(ValueError, match="enable_thinking"):
        acfg.generate(tiny, "Well <think>\n", regex="a")


def test_a_huge_pattern_is_refused_quickly_and_a_good_one_compiles_once(tiny, monkeypatch):
    calls = []
    monkeypatch.setattr(constraint, "_compile", lambda *arguments: calls.append(1) or COMPILE(*arguments))
    for _ in range(2):
        assert acfg.generate(tiny, ["a", "b"], regex="only", length=6)[1].text == "only"
    assert len(calls) == 1
    monkeypatch.setattr(constraint, "MAX_SECONDS", 1)
    with pytest.raises(ValueError, match=r"over 1 seconds|of memory"):
        acfg.generate(tiny, "a", regex="[ab]*a[ab]{40}")


class OnlyTheBest(acfg.Static):
    def mix(self, cond, weak, scale):
        return cond.masked_fill(cond < cond.amax(-1, keepdim=True), -torch.inf)


@pytest.mark.parametrize(
    ("guidance", "options"),
    [
        *((each, {"steps": 5}) for each in (None, acfg.Static(), acfg.Shallow(), acfg.RandomRemask(), OnlyTheBest())),
        (acfg.Adaptive(plausibility=1), {"steps": 3, "top_k": 1, "temperature": 1}),
        *((acfg.Adaptive(), {"order": order, "steps": 4}) for order in ("margin", "entropy", "sequential")),
        (acfg.Adaptive(), {"steps": 1, "temperature": 2, "top_p": 0.1, "schedule": "dream", "defer_eos": True}),
        *((acfg.Adaptive(), {rule: 0.01, "block": 8}) for rule in ("threshold", "factor", "entropy_bound")),
        (acfg.Adaptive(), {"speed": "fast", "block": 8, "weak_lag": True, "stop": ["name"], "suffix": "."}),
        (acfg.Adaptive(), {"sampler": "remdm", "steps": 8, "trace": True, **RANDOM}),
        (acfg.Adaptive(plausibility=1), {"sampler": "smc", "steps": 5, **RANDOM}),
        (
            None,
            {"sampler": "smc", "sampler_options": {"reward": lambda text: len(text), "every": 1}, "steps": 3, **RANDOM},
        ),
    ],
)
def test_it_holds_under_every_setting(tiny, guidance, options):
    assert_valid(acfg.generate(tiny, ["a", "b c"], guidance, json_schema=PERSON, length=32, **options), PERSON)


@pytest.mark.parametrize("family", [*FAMILIES, "sdar", "llada2.1", "a2d-qwen3-bd3lm"])
def test_it_holds_on_every_family_with_parts_of_characters(small, family):
    for options in ({}, RANDOM):
        results = acfg.generate(small(family).model, ["a", "bc"], regex="[雪-雲]{2}é?", length=11, **options)
        assert all(re.fullmatch("[雪-雲]{2}é?", each.text) and each.finish_reason == "stop" for each in results)


def test_a_step_makes_its_count_in_any_order_and_batch(tiny):
    options = {"json_schema": PERSON, "length": 32, "steps": 4, **RANDOM}
    steps = list(acfg.stream(tiny, "a", **options))
    assert [len(step.revealed) for step in steps] == [8] * 4 and steps[0].revealed != list(range(8))
    assert acfg.generate(tiny, ["b c", "a"], **options)[1] == steps[-1].result
    assert set(steps[-1].ids[len(steps[-1].result.ids) :]) <= tiny.tokenizer.end_ids
    greedy = [
        acfg.generate(tiny, "a", json_schema=PERSON, length=32, steps=8, sampler=s)[0].ids
        for s in ("default", "speculative")
    ]
    assert greedy[0] == greedy[1]


def test_the_constraint_acts_after_guidance_and_before_the_cut(tiny):
    a, b, c, d = tiny.tokenizer.encode("a b c d".replace(" ", ""))

    def logits(ids):
        values = torch.full((*ids.shape, tiny.vocabulary), -30.0)
        is_weak = (ids[0] == tiny.mask_id).float()
        values[..., a], values[..., b], values[..., c], values[..., d] = 5, 4 + 3 * is_weak, 3, -10 - 90 * is_weak
        return values

    def text(guidance, regex):
        return acfg.generate(scripted(tiny, logits), [a], guidance, regex=regex, length=2)[0].text

    assert [text(None, "[bc]"), text(acfg.Static(1), "[bc]"), text(acfg.Static(1), "[b-d]")] == ["b", "c", "d"]
    assert [text(acfg.Static(1, plausibility=0.01), "[b-d]"), text(acfg.Static(1, plausibility=1), "[bc]")] == [
        "c",
        "c",
    ]
    (result,) = acfg.generate(scripted(tiny, logits), [a], None, regex="[bc]", length=2, logprobs=True)
    assert result.logprobs == pytest.approx([torch.tensor(1.0).sigmoid().log().item()], abs=1e-5)


def test_a_users_sampler_gets_candidates_that_fit_or_a_clear_error(tiny):
    def at_once(x):
        p = yield x.predict()
        x.write(p.positions, p.tokens)

    def stubborn(x):
        yield x.predict()
        x.write(x.answer[0], x.tokenizer.encode("x"))

    assert_valid(acfg.generate(tiny, "a", json_schema=PERSON, length=32, sampler=at_once, n=3, temperature=1), PERSON)
    with pytest.raises(ValueError, match=r"after writing \{\d+: 'x'\}, no answer matches the json_schema"):
        acfg.generate(tiny, "a", json_schema=PERSON, length=32, sampler=stubborn)


@pytest.mark.parametrize("kind", ["WordPiece", "Metaspace"])
def test_a_tokenizer_that_drops_the_first_space(tiny, kind):
    words = ["a", "b", "##a", "##b"] if kind == "WordPiece" else ["▁a", "▁b", "a", "b", "▁"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: i for i, w in enumerate([*words, "[UNK]"])}))
    backend.decoder = getattr(tokenizers.decoders, kind)()
    backend.add_special_tokens(["[UNK]", "[MASK]", "[SEP]"])
    model = scripted(tiny, lambda ids: torch.zeros(*ids.shape, len(words) + 3))
    model.tokenizer = Tokenizer(backend, backend.token_to_id("[MASK]"), [backend.token_to_id("[SEP]")])
    model.mask_id = model.runner.mask_id = model.tokenizer.mask_id
    model.vocabulary = len(words) + 3
    texts = {each.text for each in acfg.generate(model, [0], None, regex="ab? b", length=6, n=30, **RANDOM)}
    assert texts == {"a b", "ab b"}


def test_the_command_takes_a_file_and_a_config_takes_either(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "person.json").write_text(json.dumps(PERSON, indent=1), "utf-8-sig")
    status, printed, _ = cli(
        "generate", "a", "--model", tiny_folder, "--json-schema", "person.json", "--length", 32, "--json"
    )
    assert status == 0 and json.loads(json.loads(printed)["text"]).keys() == {"name", "age"}
    assert "missing.json is missing" in cli("generate", "a", "--model", tiny_folder, "--json-schema", "missing.json")[2]

    (tmp_path / "q.jsonl").write_text('{"prompt": "a", "answer": {"b": [1, true], "a": "x"}}\n')
    schema = {"const": {"a": "x", "b": [1, True]}}

    def score(written):
        (tmp_path / "c.yaml").write_text(f"tasks: q.jsonl\nguidance: none\nout: run\njson_schema: {written}\n")
        status, _, errors = cli("eval", "--config", "c.yaml", "--model", tiny_folder, "--metric", "exact_match")
        assert status == 0, errors
        return acfg.open_run("run").rows[0]["value"], acfg.open_run("run").items[0]["outputs"][0]["text"].strip()

    assert score(json.dumps(schema)) == (1, '{"a": "x", "b": [1, true]}')
    assert score("person.json")[0] == 0
    (tmp_path / "person.json").write_text(json.dumps(schema))
    assert score("person.json")[0] == 1


def test_a_tasks_stop_strings_do_not_cut_a_match(tiny):
    run = acfg.evaluate(tiny, "countdown_generated:3", None, limit=1, regex="a\n\nInput: b", length=20)
    (output,) = run.items[0]["outputs"]
    assert output.get("graded_text", output["text"]) == "a\n\nInput: b"


def test_a_schema_in_openais_envelope_is_enforced(tiny):
    named = {"name": "x", "strict": True, "schema": PERSON}
    for wrapped in (named, {"type": "json_schema", "json_schema": named}):
        assert_valid(acfg.generate(tiny, "a", None, json_schema=wrapped, length=32, steps=2), PERSON)


@pytest.mark.parametrize(
    ("answer", "written", "score"),
    [
        ([{"p": 1}, {"p": 2}], [{"p": 1}, {"p": 2}], 1),
        ([{"p": 1}, {"p": 2}], [{"p": 1}, {"p": 9}], 0),
        ([1, 2], [1, 2.0], 1),
        (["a", "b"], ["a"], 0),
        ({"a": "x"}, {"a": "X"}, 0),
        ({"a": 1}, {"a": True}, 0),
        ({"p": "</think>"}, {"p": "</think>"}, 1),
    ],
)
def test_a_json_answer_is_compared_whole_and_by_value(tiny, answer, written, score):
    schema = {"type": "array" if isinstance(written, list) else "object", "const": written}
    run = acfg.evaluate(tiny, [{"prompt": "a", "answer": answer}], None, json_schema=schema, length=24, steps=1)
    assert [row["value"] for row in run.rows] == [score] * 2
