"""HumanEval, MBPP, IFEval and the other benchmarks with a folder of their own, without a network."""

import csv
import json
import random
import socket
import sys
from pathlib import Path

import lm_eval.tasks
import nltk
import pytest

import acfg
from acfg.evals.replies import grade_replies
from acfg.evals.spec import Spec
from acfg.evals.tasks import lm_eval_internals
from tests.support import asset, reciting, resolved, results_of, write_rows

HUMANEVAL = {"prompt": "def one():\n", "test": "def check(f):\n    assert f() == 1", "entry_point": "one"}
MBPP = {
    "text": "Write a box.",
    "test_list": ["assert box", "assert box.size == 2", "assert Box.size == 2"],
    "test_setup_code": "box = Box()",
}
BOX = "def two():\n    return 2\nclass Box:\n    size = two()"
SCIQ = {"question": "Wet?", "distractor1": "a", "distractor2": "b", "distractor3": "c", "correct_answer": "water"}


def ifeval_row(name, **arguments):
    return {"key": 1, "prompt": f"Mind {name}.", "instruction_id_list": [name], "kwargs": [arguments]}


IFEVAL = [
    ifeval_row("punctuation:no_comma"),
    ifeval_row("length_constraints:number_sentences", num_sentences=2, relation="at least"),
    ifeval_row("change_case:capital_word_frequency", capital_frequency=1, capital_relation="at least"),
    ifeval_row("length_constraints:nth_paragraph_first_word", num_paragraphs=1, nth_paragraph=1, first_word="it"),
]
ROWS = {"humaneval/test": [HUMANEVAL], "mbpp/test": [MBPP], "ifeval/train": IFEVAL}


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    attempts = []

    def refuse(*args, **options):
        attempts.append(args)
        raise ConnectionError("these tests use no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    (english := tmp_path / "nltk/tokenizers/punkt_tab/english").mkdir(parents=True)  # it knows one abbreviation
    for name in ("collocations.tab", "sent_starters.txt", "ortho_context.tab"):
        (english / name).touch()
    (english / "abbrev_types.txt").write_text("zz")
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk")])
    nltk.tokenize._get_punkt_tokenizer.cache_clear()
    yield
    assert not attempts


@pytest.fixture
def data(tmp_path):
    for name, rows in ROWS.items():
        write_rows(tmp_path / f"data/{name}.jsonl", rows)
    return tmp_path / "data"


def task_of(name, data, **options):
    (task,) = resolved(Spec([name], str(data), allow_unsafe_code=True, **options))
    return task


def graded(task, *texts):
    """By metric and filter, the items' values. Each item has a text, or a list of them."""
    answers = [[{"text": text} for text in ([each] if isinstance(each, str) else each)] for each in texts]
    scores = task.grade(answers)
    return {(first.metric, first.filter): [own[i].value for own in scores] for i, first in enumerate(scores[0])}


def test_eval_and_grade_run_code_only_with_allow_unsafe_code(cli, tiny_folder, data, tmp_path, monkeypatch, caplog):
    run, ran = tmp_path / "run", []
    monkeypatch.setattr(
        lm_eval_internals, "run_programs", lambda programs: ran.extend(programs) or [False] * len(programs)
    )
    flags = ["--tasks", "humaneval,mbpp,ifeval", "--data-dir", data, "--out", run, "--length", 2, "--shots", 0]
    status, _, errors = cli("eval", *flags, "--model", tmp_path / "no-model")
    assert status == 2 and "--allow-unsafe-code" in errors and not ran

    status, _, errors = cli("eval", *flags, "--model", tiny_folder, "--guidance", "none", "--allow-unsafe-code")
    assert status == 0 and ran
    results = results_of(run)
    assert [row["metric"] for row in results["rows"]][:3] == ["pass@1", "pass_at_1", "prompt_level_strict_acc"]

    ran.clear()
    status, _, errors = cli("grade", run)
    assert status == 2 and "--allow-unsafe-code" in errors and not ran
    assert cli("grade", run, "--allow-unsafe-code")[0] == 0 and results_of(run) == results


def test_a_model_that_writes_the_solution_scores(tiny, data):
    ids = tiny.tokenizer.encode(" return 1\nprint(")
    run = acfg.evaluate(reciting(tiny, ids), "humaneval", None, data_dir=data, length=len(ids), allow_unsafe_code=True)
    assert [(row["metric"], row["value"]) for row in run.rows] == [("pass@1", 1)]
    assert "lm_eval.tasks.humaneval.utils" not in sys.modules  # the harness used alone keeps its own metric


def test_variants_share_their_folder(data):
    assert graded(task_of("humaneval_instruct", data), " return 1\n```\nDone!") == {("pass@1", "create_test"): [1]}
    sampled = graded(task_of("humaneval_64", data), [" return 1"] + [" return 2"] * 63)
    assert sampled == {(f"pass@{k}", "create_test"): [pytest.approx(k / 64)] for k in (2, 8, 16, 32, 64)}
    assert graded(task_of("mbpp", data), BOX) == {("pass_at_1", None): [1]}
    both = graded(task_of("mbpp_instruct", data), f"{BOX}\n```\nDone!")
    assert both == {("pass_at_1", "extract_code"): [0], ("pass_at_1", "keep_first_word"): [1]}


@pytest.mark.parametrize("name", ["humaneval_plus", "humaneval_instruct", "mbpp_plus"])
def test_data_may_be_in_a_folder_named_after_the_variant(tmp_path, name):
    plus = {"prompt": "Write two.", "test_list": ["assert two() == 2"] * 3}
    row, text = (plus, BOX) if name == "mbpp_plus" else (HUMANEVAL, " return 1")
    write_rows(tmp_path / name / "test.jsonl", [row])
    assert list(graded(task_of(name, tmp_path), text).values()) == [[1]]


def test_a_task_that_includes_humaneval_still_needs_allow_unsafe_code(data, tmp_path):
    stock = Path(lm_eval.tasks.__file__).parent / "humaneval/humaneval.yaml"
    (tmp_path / "mine.yaml").write_text(f"include: {stock}\ntask: mine\nunsafe_code: false\n")
    with pytest.raises(ValueError, match="--allow-unsafe-code"):
        resolved(Spec(["mine"], str(data), str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "solution", "chosen"),
    [("humaneval", "canonical_solution", ["HumanEval/0", "HumanEval/38"]), ("mbpp", "code", [11, 367])],
)
def test_real_rows(tmp_path, name, solution, chosen):
    rows = map(json.loads, asset(f"data/{name}/test.jsonl").read_text().splitlines())
    write_rows(tmp_path / name / "test.jsonl", rows := [row for row in rows if row["task_id"] in chosen])
    task = task_of(name, tmp_path)
    assert list(graded(task, *(row[solution] for row in rows)).values()) == [[1, 1]]
    assert list(graded(task, "", "").values()) == [[0, 0]]


@pytest.mark.parametrize("form", ["absent", "null", "sheet"])
def test_ifeval_reads_each_form_of_kwargs(tmp_path, form):
    nulls = dict.fromkeys(name for row in IFEVAL for name in row["kwargs"][0]) if form != "absent" else {}
    rows = [row | {"kwargs": [nulls | row["kwargs"][0]]} for row in IFEVAL]
    if form == "sheet":
        rows[3]["kwargs"][0]["nth_paragraph"] = 1.0  # as pandas writes it
    (write_sheet if form == "sheet" else write_rows)(tmp_path / "ifeval/train.jsonl", rows)
    task, key = task_of("ifeval", tmp_path), ("prompt_level_strict_acc", None)
    assert graded(task, *["It is BIG. It is red."] * 4)[key] == [True] * 4
    assert graded(task, *["Well, it costs 0.5 or 0"] * 4)[key] == [False] * 4
    assert not any(score.unparsed for own in task.grade([[{"text": "Well, 0"}]] * 4) for score in own)


def test_ifeval_splits_sentences_with_nltks_data_or_is_refused(data):
    assert graded(task_of("ifeval", data), *["Ask Zz. Smith."] * 4)["prompt_level_strict_acc", None][1] is False
    nltk.data.path.clear()
    nltk.tokenize._get_punkt_tokenizer.cache_clear()
    with pytest.raises(ValueError, match=r"nltk\.downloader punkt_tab"):
        task_of("ifeval", data)


@pytest.mark.parametrize(
    "reply",
    [
        "Here it is:\n```python\nimport math\n\n{code}\n```\nIt adds them.\n```\nprint(1 / 0)\n```",
        "Sure.\n\nimport math\n\n{code}",
        "```\n{code}",
        "{code}\nThis function does it.\nprint(input())",
        "So: ```python\nfrom __future__ import annotations\n{code}\n[DONE]```\nExample:\n```\nx = one(2)\n```",
        "```python\nimport math\n```\nand\n```python\nTAU = math.tau\n{code}\n```",
    ],
)
@pytest.mark.parametrize("name", ["humaneval", "mbpp"])
def test_a_chat_reply_with_a_whole_function_is_graded_as_code(data, name, reply):
    write_rows(data / "humaneval/test.jsonl", [HUMANEVAL | {"prompt": 'def one():\n    """One."""\n'}])
    task = task_of(name, data, chat=True, shots=0)
    right = "def one():\n    return 1" if name == "humaneval" else BOX
    for program, passes in ((right, 1), (right.replace("return", "return None and"), 0)):
        _, ((score,),) = grade_replies(task, [[{"text": reply.format(code=program), "finish_reason": "stop"}]])
        assert score.value == passes


def test_ifeval_is_deterministic(tmp_path):
    drawn = ifeval_row("keywords:letter_frequency", letter="#", let_frequency=1, let_relation="at least")
    unsure = ifeval_row("language:response_language", language="fi")
    write_rows(tmp_path / "ifeval/train.jsonl", [drawn] * 6 + [unsure] * 6)
    task, state = task_of("ifeval", tmp_path), random.getstate()
    for values in graded(task, *["abcdefghijklm"] * 6, *["Otec matka syn."] * 6).values():
        assert values[:6] == values[:1] * 6 and values[6:] == values[-1:] * 6
    assert random.getstate() == state


def test_ifeval_names_a_missing_package(data, monkeypatch):
    monkeypatch.setattr(lm_eval_internals, "find_spec", lambda name: None if name == "langdetect" else True)
    with pytest.raises(ValueError, match=r'IFEval needs langdetect: .*"acfg\[eval\]"'):
        task_of("ifeval", data)


def write_sheet(path, rows):
    path.parent.mkdir(parents=True)
    with path.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


@pytest.mark.parametrize("name", ["humaneval", "mbpp"])
def test_a_sheet_gives_the_same_items(data, tmp_path, name):
    write_sheet(tmp_path / name / "test", ROWS[f"{name}/test"])
    assert task_of(name, tmp_path).items == task_of(name, data).items


@pytest.mark.parametrize(
    ("file", "row", "message"),
    [
        ("mbpp/test", MBPP | {"test_list": "assert 1"}, "line 1: test_list must be JSON"),
        ("mbpp/test", MBPP | {"test_list": [1, 2, 3]}, "line 1: test_list must be a list of one or more texts"),
        ("mbpp/test", MBPP | {"test_list": ["assert 1"]}, "line 1: test_list must hold three"),
        ("ifeval/train", IFEVAL[0] | {"kwargs": [{}, {}]}, "line 1: kwargs must hold one object for each"),
        ("ifeval/train", ifeval_row("no:such"), "row 1.*no:such"),
        ("ifeval/train", ifeval_row("punctuation:no_comma", colour="red"), "row 1.*colour"),
    ],
)
def test_a_bad_row_is_named_before_the_run(tmp_path, file, row, message):
    write_rows(tmp_path / f"{file}.jsonl", [row])
    with pytest.raises(ValueError, match=message):
        task_of(file.partition("/")[0], tmp_path)


def test_sciq_needs_neither_support_nor_a_training_split(tmp_path, caplog):
    write_rows(tmp_path / "sciq/test.jsonl", [SCIQ | {"support": ""}])
    assert task_of("sciq", tmp_path).items[0].requests[3].answer == " water" and not caplog.text
    with pytest.raises(ValueError, match=r"train\.jsonl is missing, and sciq takes its few-shot examples from it"):
        task_of("sciq", tmp_path, shots=1)
