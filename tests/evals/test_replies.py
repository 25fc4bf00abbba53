"""Every task grades the answer in a chat or reasoning model's reply, and never its reasoning."""

import json

import pytest
from lm_eval.api.instance import Instance

import acfg
from acfg.evals.replies import read_answer
from acfg.evals.tasks.task import Request
from acfg.harness import DiffusionLM
from acfg.models.tokenizer import Tokenizer
from reference.checkpoint import TEMPLATE, byte_tokenizer
from tests.support import reciting, regraded, write_rows

QUIZ = [{"question": "Capital?", "answer": "Lisbon"}]
THOUGHT = "<think>\nPorto?\n\nNo.\n</think>\n\n"


def replying(like, text):
    """A model, and settings under which it writes this text and ends its turn, all in one step."""
    ids = [*like.tokenizer.encode(text), 256]
    return reciting(like, ids), {"length": len(ids), "steps": 1}


def evaluated(like, text, tasks=QUIZ, out=None, guidance=None, **options):
    model, settings = replying(like, text)
    return acfg.evaluate(model, tasks, guidance, out, **settings, **{"chat": True} | options)


def outcomes(rows):
    return ["right" if row["value"] else "unparsed" if row["unparsed"] else "wrong" for row in rows]


@pytest.mark.parametrize(
    ("reply", "stops", "answer"),
    [
        (f"{THOUGHT}Lisbon\n\nMore", ["\n\n"], "Lisbon"),
        ("Porto?</think> Lisbon", [], "Lisbon"),
        ("<think>Lisbon", [], ""),
        ("Write <think> first", [], "Write <think> first"),
        ("Sure! <think>Porto\n\nNo</think>\n\nLisbon", ["\n\n"], "Lisbon"),
        (f"{THOUGHT}{THOUGHT}Lisbon", ["\n\n"], "Lisbon"),
        (f"{THOUGHT}<think>Lisbon", [], ""),
        (f"{THOUGHT}    return 1\nprint(f())", ["\nprint"], "    return 1"),
        ("\n\nLisbon", ["\n\n"], "Lisbon"),
        ("Sure! Here it is:\n\nLisbon\n\nMore", ["\n\n"], "Lisbon"),
        ("Sure, Lisbon. More", ["\n", ".", ","], "Lisbon"),
        ("Lisbon. Here is why:\n\nMore", ["\n\n"], "Lisbon. Here is why:"),
        (".5", ["."], ".5"),
        ("Question: Capital?\nLisbon\nQuestion: Next?", ["Question:"], "Question: Capital?\nLisbon\n"),
    ],
    ids=repr,
)
def test_which_part_of_a_reply_is_graded(reply, stops, answer):
    request = Request("generation", [], {"stop": stops}, whole_reply=True)
    assert read_answer(request, {"text": reply})["text"] == answer


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        (f"{THOUGHT}Lisbon", {}, ["right", "right"]),
        (f"{THOUGHT}Lisbon", {"chat": False}, ["right", "right"]),
        ("<think>Lisbon</think>Porto", {}, ["wrong", "wrong"]),
        ("<think>Lisbon", {}, ["wrong", "wrong"]),
        ("The capital is:\n\n**Lisbon**", {}, ["right", "right"]),
        ("A good question.\n\nLisbon", {}, ["unparsed", "right"]),
        ("Porto\n\nA fine city.", {}, ["wrong", "wrong"]),
    ],
    ids=repr,
)
def test_own_questions(tiny_chat, reply, options, expected):
    run = evaluated(tiny_chat, reply, **options)
    assert outcomes(run.rows) == expected and run.items[0]["outputs"][0]["text"] == reply
    assert regraded(run.path)["rows"] == run.rows


def test_the_users_own_stop_string_stops_the_model(tiny_chat):
    (output,) = evaluated(tiny_chat, f"{THOUGHT}Lisbon\nMore", stop="\n").items[0]["outputs"]
    assert (output["text"], output["graded_text"]) == (f"{THOUGHT}Lisbon", "Lisbon")


@pytest.mark.parametrize(("reply", "answer"), [("Porto?\n</think>\nLisbon\nMore", "Lisbon"), ("Lisbon", "")])
def test_reasoning_that_the_template_opens(tiny_chat, monkeypatch, reply, answer):
    template = TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
    monkeypatch.setattr(tiny_chat, "tokenizer", Tokenizer(byte_tokenizer(260), 257, [256], template))
    assert evaluated(tiny_chat, reply, stop="\n").items[0]["outputs"][0]["graded_text"] == answer


def test_a_puzzle(tiny_chat):
    options = {"tasks": "countdown_generated:3", "limit": 1, "shots": 0}
    solution = evaluated(tiny_chat, "", **options).items[0]["target"]
    replies = [f"{THOUGHT}Here it is:\n{solution}\nDone.", solution.replace(",", "\n")]
    assert [outcomes(evaluated(tiny_chat, reply, **options).rows) for reply in replies] == [["right"], ["unparsed"]]


def test_a_task_of_the_harness(tiny_chat, tmp_path):
    write_rows(tmp_path / "data/mine/test.jsonl", QUIZ)
    task = "dataset_path: none, test_split: test, output_type: generate_until, doc_to_text: question"
    (tmp_path / "mine.yaml").write_text(f"{{task: mine, {task}, doc_to_target: answer}}")  # it stops at a blank line
    options = {"tasks": "mine", "data_dir": tmp_path / "data", "include_path": tmp_path}
    for reply, expected in [(f"{THOUGHT}Lisbon\n\nMore", "right"), ("A good question.\n\nLisbon", "unparsed")]:
        assert outcomes(evaluated(tiny_chat, reply, **options).rows) == [expected]


@pytest.mark.parametrize(
    ("reply", "answer", "warning"),
    [
        (f"{THOUGHT}Lisbon", "Lisbon", ""),
        ("Well.\n\nLisbon", "Well.", "cut text from 1 of 1 chat replies"),
        ("<think>Lisbon", "", "1 of 1 replies hold no answer"),
    ],
)
def test_the_model_for_the_harness(tiny_chat, caplog, reply, answer, warning):
    model, settings = replying(tiny_chat, reply)
    lm = DiffusionLM(model, None, **settings)
    context = lm.apply_chat_template([{"role": "user", "content": "Capital?"}])
    assert lm.generate_until([Instance("generate_until", {}, (context, {"until": ["\n\n"]}), 0)]) == [answer]
    assert warning in caplog.text if warning else not caplog.text


def store_as_released(folder, **fields):
    """Turns the folder's one answer into one that an earlier release wrote, and grades it."""
    (file,) = folder.glob("answers/*")
    header, record = map(json.loads, file.read_text().splitlines())
    del record["answer"]["whole_reply"]
    write_rows(file, [header, record | {"answer": record["answer"] | fields}])
    return regraded(folder)["rows"]


@pytest.mark.parametrize(
    ("text", "stop_string", "chat", "is_written_again"),
    [
        ("<think>\nPorto?", True, False, True),
        ("A good question.", True, True, True),
        ("Porto<|end_turn|>", False, True, True),
        ("Porto", False, True, False),
        ("Porto", True, False, False),
    ],
)
def test_only_replies_that_ended_wrongly_are_generated_again(
    tiny_chat, tmp_path, text, stop_string, chat, is_written_again
):
    model, settings = replying(tiny_chat, f"{THOUGHT}Lisbon")
    model.source = tiny_chat.source
    acfg.evaluate(model, QUIZ, None, tmp_path, chat=chat, **settings)
    assert outcomes(store_as_released(tmp_path, text=text, stop_string=stop_string))[0] == (
        "unparsed" if is_written_again and stop_string else "wrong"
    )
    for _ in range(2):
        run = acfg.evaluate(model, QUIZ, None, tmp_path, chat=chat, **settings)
        assert (
            run.rows[0]["value"] == is_written_again and len(list(tmp_path.glob("answers/*"))) == 1 + is_written_again
        )


def test_cut_replies_get_no_verdict_beside_whole_ones(tiny_chat, tmp_path):
    old = evaluated(tiny_chat, "Lisbon", out=tmp_path / "old")
    store_as_released(old.path, text="Well.", stop_string=True)
    report = acfg.compare(old.path, evaluated(tiny_chat, "Lisbon", guidance=acfg.Static()))
    assert report.answer.startswith("No verdict") and "by other rules" in report.cautions[0]
