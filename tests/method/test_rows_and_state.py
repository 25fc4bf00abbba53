"""`view.row`, `view.state`, `view.logits`, the guidance `context`, and log-probabilities."""

import json

import pytest
import torch

import acfg
from acfg.evals.store import RunFolder
from tests.made_up import write_benchmarks
from tests.server.test_server import serving
from tests.support import counting, cramped, write_rows

ROWS = [{"context": f"Box {i} is {'very ' * i}red.", "question": f"Box {i}?", "answer": "red"} for i in range(4)]
SHAPE = {"length": 6, "stop_at_eos": False}


def ids_of(*arguments, **options):
    return [result.ids for result in acfg.generate(*arguments, **SHAPE | options)]


def shown(row):
    return f"{row['context']}\n\nQuestion: {row['question']}\nAnswer:"


def without_passage(row):
    return acfg.NegativePrompt(shown(row).replace(row["context"], ""), 3)


class Counting(acfg.Guidance):
    """It hides as many tokens as it has been called, so every call must be counted exactly once."""

    scale = 3

    def hide(self, view):
        view.state.setdefault("calls", []).append(1)
        return view.visible[: len(view.state["calls"])]

    def mix(self, cond, weak, scale, view):
        view.state["calls"].append(1)
        return super().mix(cond, weak, scale)


class ByProgress(acfg.Guidance):
    scale = 3

    def hide(self, view):
        return view.visible[: 1 + 2 * int((view.ids[view.start :] != view.mask_id).sum())]


@pytest.mark.parametrize("options", [{}, {"cache": "dual", "block": 3}, {"chat": True}])
def test_context_is_the_prompt_without_the_passage(tiny_chat, monkeypatch, options):
    options = {"chat": False} | options
    alone = [ids_of(tiny_chat, shown(row), without_passage(row), **options)[0] for row in ROWS]
    calls, trunk = [], tiny_chat.runner.trunk
    monkeypatch.setattr(tiny_chat.runner, "trunk", lambda passes: calls.append(len(passes)) or trunk(passes))
    assert ids_of(tiny_chat, ROWS, acfg.Context(3), **options) == alone
    assert calls == [8] * 6 and alone != ids_of(tiny_chat, ROWS, None, **options)  # all rows share each batch


def test_context_on_a_block_model_and_in_a_likelihood(small, tiny):
    sdar = small("sdar").model
    alone = [ids_of(sdar, shown(row), without_passage(row), chat=False)[0] for row in ROWS]
    assert ids_of(sdar, ROWS, acfg.Context(3), chat=False) == alone
    for model in (sdar, tiny):
        expected = [acfg.loglikelihood(model, [(shown(row), "red")], without_passage(row))[0].value for row in ROWS]
        assert [x.value for x in acfg.loglikelihood(model, ROWS, acfg.Context(3))] == pytest.approx(expected, abs=1e-3)


def test_each_row_has_its_negative_prompt_and_its_passages(cli, tiny, tiny_folder, tmp_path):
    (tmp_path / "p.csv").write_text('Prompt,Negative Prompt,Context\nA b c,no,"[""A "", "" c""]"\nA b c,never,b\n')
    command = ["generate", "--model", tiny_folder, "--input", tmp_path / "p.csv", "--length", 6, "--scale", 3, "--json"]
    for guidance, others in (("negative", ["no", "never"]), ("context", ["b", "A  c"])):
        _, printed, errors = cli(*command, "--guidance", guidance, "--no-stop-at-eos")
        expected = [ids_of(tiny, "A b c", acfg.NegativePrompt(other, 3))[0] for other in others]
        assert [json.loads(line)["ids"] for line in printed.splitlines()] == expected and "Not shown" not in errors


class Hinted(acfg.Guidance):
    row_fields = ("hint",)

    def hide(self, view):
        return view.visible[: view.row["hint"]]


@pytest.mark.parametrize(
    ("guidance", "bad", "cause"),
    [
        (acfg.Context(), {"context": ""}, "needs a field named context"),
        (acfg.Context(), {"context": "Elsewhere"}, "'Elsewhere' is not in the prompt"),
        (acfg.NegativePrompt(), {"negative_prompt": None}, "needs negative_prompt"),
        (Hinted(), {"hint": None}, "needs a field named hint"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not shown")
def test_a_row_that_lacks_something_is_refused_by_its_number_before_the_run(tiny, monkeypatch, guidance, bad, cause):
    good = {"prompt": "Red. What?", "context": "Red.", "negative_prompt": "No", "hint": 1, "answer": "red"}
    rows, passes = [good, good | {"prompt": "Red. Why?"} | bad], counting(tiny, monkeypatch)
    for call, noun in ((acfg.generate, "prompt"), (acfg.loglikelihood, "pair"), (acfg.evaluate, "item")):
        with pytest.raises(ValueError, match=f"{noun} 2: .*{cause}"):
            call(tiny, rows, guidance)
    assert not passes


@pytest.mark.parametrize("more", [{}, {"choices": ["red", "blue"]}])
def test_an_evaluation_shows_the_passage_and_steers_towards_it(tiny, more):
    rows = [row | more for row in ROWS]
    run = acfg.evaluate(tiny, rows, [acfg.Context(1), acfg.Context(3)], length=3)
    assert [item["prompt"] for item in run.items[4:]] == list(map(shown, ROWS))
    for row, item in zip(rows, run.items[4:], strict=True):
        (alone,) = acfg.evaluate(tiny, [row], without_passage(row), length=3).items
        ours, theirs = ([each.get("text", each.get("value")) for each in x["outputs"]] for x in (item, alone))
        assert ours == (pytest.approx(theirs, abs=1e-3) if more else theirs)


@pytest.mark.filterwarnings("ignore:.*not shown")
def test_the_row_is_part_of_the_key_only_for_code_that_can_read_it(tiny, tmp_path):
    def run(*hints):
        rows = [{"prompt": "One and the same:", "hint": hint, "answer": "a"} for hint in hints]
        return acfg.evaluate(tiny, rows, ["static", Hinted(3)], tmp_path, length=6)

    first = run(1, 9)
    assert len(RunFolder(tmp_path).answers()) == 3
    assert first.items[2]["outputs"][0]["text"] != first.items[3]["outputs"][0]["text"]
    run(1, 5)
    assert len(RunFolder(tmp_path).answers()) == 4


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ([ROWS[0] | {"id": 7}], {"context", "question", "id"}),
        ("gsm8k", {"question"}),
        ("piqa", {"goal"}),
        ("gpqa_main_n_shot", {"Question"}),
        ("countdown_generated:3", {"question"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not shown")
def test_a_row_is_read_only_and_lacks_its_answer(tiny, tmp_path, task, fields):
    seen = set()

    class Looking(acfg.Guidance):
        def hide(self, view):
            with pytest.raises(TypeError):
                view.row["new"] = 1
            seen.update(name for name in view.row if not name.startswith("choice"))
            return view.visible

    def looking(x):
        assert set(x.row) == fields
        return (yield from acfg.samplers.default(x))

    options = {"limit": 1, "shots": 0, "samples": 1, "length": 1, "data_dir": write_benchmarks(tmp_path)}
    acfg.evaluate(tiny, task, Looking(), sampler=looking, **options)
    assert seen == fields


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 1}, {"trace": True}, {"cache": "weak"}, {"temperature": 1, "sampler": "smc"}],
    ids=["alone", "traced", "cached", "forked"],
)
def test_state_lasts_and_counts_each_step_once(tiny, options):
    assert ids_of(tiny, ROWS, Counting(), **options) == ids_of(tiny, ROWS, ByProgress(), **options)


def test_a_step_that_is_tried_again_leaves_the_state_alone(tiny, monkeypatch):
    expected = ids_of(tiny, ROWS, ByProgress())
    cramped(tiny, monkeypatch, 200)
    assert ids_of(tiny, ROWS, Counting()) == expected


def test_a_likelihood_draw_starts_without_state_and_drafts_refuse_it(tiny):
    class First(acfg.Guidance):
        scale = 3

        def hide(self, view):
            return view.visible[:1]

    ours, theirs = ([x.value for x in acfg.loglikelihood(tiny, ROWS, each)] for each in (Counting(), First()))
    assert ours == pytest.approx(theirs, abs=1e-3)
    with pytest.raises(ValueError, match=r"cannot use view\.state"):
        ids_of(tiny, ROWS, Counting(), sampler="speculative")


def test_logits_are_those_of_the_conditional_pass(tiny, monkeypatch):
    seen = []

    class Reading(acfg.Guidance):
        def hide(self, view):
            seen.append((view.logits, view.ids, view.positions))
            return view.visible[:1]

    passes = counting(tiny, monkeypatch)
    ids_of(tiny, ROWS, Reading(), block=3)
    assert len(passes) == 2 * len(seen) == 48
    for logits, ids, positions in seen:
        torch.testing.assert_close(logits, tiny.logits(ids)[positions], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "top_k": 5, "steps": 3}, {"schedule": "dream", "top_p": 0.5}]
)
def test_logprobs_equal_a_replay_on_the_plain_network(tiny, plain_tiny, options):
    prompt = tiny.tokenizer.encode("A prompt")
    (result,) = acfg.generate(tiny, [prompt], acfg.Static(2), logprobs=True, **SHAPE | options)
    assert [result.ids] == ids_of(tiny, [prompt], acfg.Static(2), **options) and min(result.steps) == 0
    for i, (token, step) in enumerate(zip(result.ids, result.steps, strict=True)):
        answer = [each if at < step else tiny.mask_id for each, at in zip(result.ids, result.steps, strict=True)]
        cond, weak = (plain_tiny(torch.tensor(start + answer))[8 + i] for start in (prompt, [tiny.mask_id] * 8))
        logits = cond + 2 * (cond - weak)
        if "temperature" in options:
            logits = logits[:260].index_fill(0, torch.tensor(tiny.mask_id), -torch.inf) / 0.7
            logits[logits < logits.topk(5).values[-1]] = -torch.inf
        assert result.logprobs[i] == pytest.approx(float(logits.log_softmax(-1)[token]), abs=1e-3)


def test_logprobs_follow_the_last_write_and_the_winning_fork(cli, tiny, tiny_folder, tmp_path):
    def rewrites(x):
        p = yield x.predict()
        x.write(p.positions, p.tokens)
        fork = x.fork()
        fork.write(x.answer[1], x.mask_id)
        yield fork.predict()
        fork.write(x.answer[1], 70)
        return fork

    (result,) = acfg.generate(tiny, "Hi", None, sampler=rewrites, logprobs=True, length=3, stop_at_eos=False)
    ids = [*tiny.tokenizer.encode("Hi"), result.ids[0], tiny.mask_id, result.ids[2]]
    assert result.steps == [0, 1, 0]
    assert result.logprobs[1] == pytest.approx(float(tiny.logits(ids)[3].log_softmax(-1)[70]), abs=1e-4)
    write_rows(tmp_path / "p.jsonl", [{"prompt": "Hi"}])
    record = json.loads(cli("generate", "Hi", "--model", tiny_folder, "--length", 3, "--logprobs")[1])
    assert len(record["logprobs"]) == len(record["steps"]) == len(record["ids"])


def test_the_server_takes_a_context(tiny_chat):
    row, shared = ROWS[1], {"guidance": "context", "scale": 3, "length": 6}
    body = shared | {"messages": [{"role": "user", "content": shown(row)}], "context": row["context"]}
    with serving(tiny_chat) as server:
        _, reply = server.ask("/v1/chat/completions", body)
        status, refusal = server.ask("/v1/chat/completions", body | {"context": "Elsewhere"})
        scoring = {
            "prompt": shown(row),
            "context": [row["context"]],
            "choices": ["red"],
            "guidance": "context",
            "scale": 3,
        }
        _, scores = server.ask("/v1/score", scoring)
    assert (
        reply["choices"][0]["message"]["content"] == acfg.generate(tiny_chat, [row], acfg.Context(3), length=6)[0].text
    )
    assert (status, refusal["error"]["param"]) == (400, "context")
    assert scores["data"][0]["value"] == pytest.approx(acfg.loglikelihood(tiny_chat, [row], acfg.Context(3))[0].value)


def test_a_bad_row_of_a_file_is_refused_before_any_answer(cli, tiny_folder, tmp_path):
    write_rows(tmp_path / "q.jsonl", [{"prompt": "a b", "context": "a"}] * 20 + [{"prompt": "a b", "context": "c"}])
    status, printed, errors = cli(
        "generate", "--model", tiny_folder, "--input", tmp_path / "q.jsonl", "--guidance", "context"
    )
    assert (status, printed) == (2, "") and "line 21" in errors


def test_the_question_keeps_words_that_equal_its_context(tiny):
    row, options = {"context": "Paris", "question": "Is Paris big?"}, {"length": 4, "logprobs": True}
    other = acfg.NegativePrompt("\n\nQuestion: Is Paris big?\nAnswer:", 2)
    assert acfg.generate(tiny, [row], acfg.Context(2), **options) == acfg.generate(tiny, [row], other, **options)
