"""Users' own benchmarks, and data files as people save them."""

import csv
import json
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import acfg
from acfg.evals.keywords import named_tasks
from acfg.evals.spec import Spec
from acfg.evals.tasks.harness_loading import read_splits
from tests.support import items_of, resolved, results_of, write_rows

QUIZ = [
    {"id": "q1", "question": "Où est 東京?", "choices": ["Japon", "Pérou; Chili"], "answer": "Japon"},
    {"id": "q2", "question": "Two\nlines", "choices": ["=1", "b, c", "d"], "answer": "d"},
]


def task_from(path, **options):
    (task,) = resolved(Spec([str(path)], **options))
    return task


def write_sheet(path, rows, delimiter=";", encoding="utf-16"):
    """With a title, an upper-case header, blank rows and Windows line ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        cells = [[json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows]
        header = [name if name == "id" else name.upper() for name in rows[0]]
        csv.writer(file, delimiter=delimiter).writerows([["My data"], [], header, *cells, [""] * len(header)])


def test_questions_with_choices(cli, tiny, tiny_folder, tmp_path):
    write_rows(tmp_path / "quiz.jsonl", QUIZ)
    flags = ["--model", tiny_folder, "--device", "cpu", "--samples", 4, "--guidance", "none,adaptive"]
    status, output, _ = cli("eval", "--tasks", tmp_path / "quiz.jsonl", "--out", tmp_path / "run", *flags)
    assert status == 0 and "cannot tell" in output
    for row, item in zip(QUIZ, items_of(tmp_path / "run")[2:], strict=True):
        pairs = [(f"Question: {row['question']}\nAnswer:", f" {choice}") for choice in row["choices"]]
        values = [result.value for result in acfg.loglikelihood(tiny, pairs, samples=4)]
        assert [each["value"] for each in item["outputs"]] == pytest.approx(values, abs=1e-3)
        assert item["scores"][0]["value"] == (row["choices"][values.index(max(values))] == row["answer"])
        assert item["fields"] == {"id": row["id"]}


def test_a_title_named_prompt_is_not_the_header(tmp_path):
    (tmp_path / "quiz.csv").write_text("Prompt,,\nid,question,answer\n1,One?,1\n")
    assert [item.target for item in task_from(tmp_path / "quiz.csv").items] == [["1"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"question": "a", "answer": "b"}\n{', r"\A[^(]*line 2: this is not JSON \([^(]*\)\Z"),
        ('{"prompt": "a"}\n{', "no field named 'answer'.* open-ended: .*line 2: this is not JSON"),
        ('{"prompt": "a", "answer": "b"}\n{"prompt": "c"}', "line 2: no field named 'answer'.* some rows have an"),
        ("{", r"\A[^(]*line 1: this is not JSON \([^(]*\)\Z"),  # said once
    ],
)
def test_a_file_that_is_neither_kind_of_task_gets_both_reasons(tmp_path, text, message):
    (tmp_path / "quiz.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        task_from(tmp_path / "quiz.jsonl")


def test_every_way_of_writing_a_quiz_gives_the_same_items(tmp_path):
    write_rows(tmp_path / "clean.jsonl", QUIZ)
    write_sheet(tmp_path / "indices.csv", [row | {"answer": i} for row, i in zip(QUIZ, (0, 2), strict=True)])
    lettered = [
        {"id": row["id"], "question": row["question"], "answer": letter}
        | dict(zip(["Option A", "option_b", "OptionC"], [*row["choices"], ""], strict=False))
        for row, letter in zip(QUIZ, "aC", strict=True)
    ]
    write_sheet(tmp_path / "letters.tsv", lettered, "\t", "utf-8-sig")
    tasks = [task_from(tmp_path / name) for name in ("clean.jsonl", "indices.csv", "letters.tsv")]
    # A request's row keeps the file's own columns.
    clean, *others = (task.with_requests(lambda request: replace(request, row=None)).items for task in tasks)
    assert [item.target for item in clean] == [0, 2] and others == [clean, clean]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (
            [{"question": "q", "choices": ["1", "2"], "answer": 1}],
            "line 1: the answer '1' could be a choice's index from 0 or its",
        ),
        ([QUIZ[0], QUIZ[1] | {"answer": 3}], "line 2: the answer '3' must be"),
        ([QUIZ[0], {"question": "q", "answer": "a"}], "line 2: either every row has choices"),
        ([QUIZ[1] | {"answer": 1}] * 10, "line 1 and later rows: no answer is 0"),
        ([QUIZ[0] | {"choices": "a, b"}], "line 1: choices must be JSON"),
        ([QUIZ[0] | {"choices": ["a", ""]}], "line 1: the choice must be text"),
        ([QUIZ[0] | {"choices": {"Japon": 1, "Chili": 0}}], "line 1: the choices must be a list"),
        ([{"question": "q", "answer": float("nan")}], "line 1: the answer must be text"),
        ([{"question": "q", "option1": "2", "option2": "1", "answer": 1}], "line 1: .* a choice's label or its text"),
        ([{"messages": [{"role": "user", "content": ""}], "answer": "a"}], "line 1: the messages are empty"),
        ([{"text": "q", "answer": "a"}], "line 1: a row needs either a prompt or a question"),
    ],
)
def test_an_unclear_file_is_refused_with_its_line(tmp_path, rows, cause):
    write_rows(tmp_path / "quiz.jsonl", rows)
    with pytest.raises(ValueError, match=f"quiz.jsonl, {cause}"):
        task_from(tmp_path / "quiz.jsonl")


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "sums.jsonl"
    write_rows(path, [{"prompt": "1+0 =", "answer": 1}, {"prompt": "1+1 =", "answer": [2, "Two"]}])
    return task_from(path, shots=1)


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        (" 2", [1, 1]),
        ("\n TWO.\nMore", [1, 1]),
        ("It is 2.", [0, 1]),
        ("2.0", [1, 1]),
        ("答案是\uff12。", [0, 1]),
        ("12, -2, 2.5 or 0.2", [0, 0]),
        ("", [0, 0]),
    ],
)
def test_prompts_with_answers(sums, text, scores):
    assert sums.items[0].requests[0].prompt == "1+0 = 1\n\n1+1 ="
    assert [score.value for score in sums.grade([[{"text": text}]])[0]] == scores


@given(st.text())
def test_any_output_can_be_graded(sums, text):
    exact, contains = (score.value for score in sums.grade([[{"text": text}]])[0])
    assert {exact, contains} <= {0, 1} and (not contains or not text.isascii() or "2" in text or "two" in text.lower())


def test_a_folder_of_harness_task_files(cli, tiny_folder, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"q": f"Is {i} odd?", "gold": i % 2} for i in range(3)])
    task = {
        "task": "odd",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
    }
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "{{q}}", "doc_to_choice": ["no", "yes"], "doc_to_target": "gold"}
    write_rows(tmp_path / "tasks/odd.yaml", [task])  # JSON is YAML
    flags = ["--model", tiny_folder, "--device", "cpu", "--guidance", "none,static", "--out", tmp_path / "run"]
    status, output, errors = cli("eval", "--tasks", "odd", "--include-path", tmp_path / "tasks", *flags)
    assert status == 0 and "cannot tell" in output, errors
    assert [row["n"] for row in results_of(tmp_path / "run")["rows"]] == [3, 3] and cli(
        "grade", tmp_path / "run", "--allow-unsafe-code"
    )[0] == 0


@pytest.mark.parametrize(
    ("task", "files"),
    [
        ("piqa", ["piqa/train", "piqa/validation"]),
        ("arc_challenge", ["arc_challenge/train", "arc_challenge/test"]),
        ("truthfulqa_mc2", ["truthfulqa/validation"]),
        ("winogrande", ["winogrande/train", "winogrande/validation"]),
        ("sudoku:10", ["planning/sudoku_4x4_10"]),
    ],
)
def test_a_data_folder_of_spreadsheets_gives_the_same_items(made_up_benchmarks, tmp_path, task, files):
    for name in files:
        rows = [json.loads(line) for line in (made_up_benchmarks / f"{name}.jsonl").read_text().splitlines()]
        write_rows(tmp_path / f"clean/{name}.jsonl", rows)
        write_sheet(tmp_path / f"sheets/{name}.csv", rows)
        for folder in ("parquet", "pandas"):
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_parquet(tmp_path / f"parquet/{name}.parquet")
        frame = pd.read_parquet(tmp_path / f"parquet/{name}.parquet")  # its lists are NumPy's now
        frame.astype(dict.fromkeys(frame.select_dtypes(int), float)).to_csv(
            tmp_path / f"pandas/{name}.csv", index=False
        )
    folders = ("clean", "sheets", "parquet", "pandas")
    clean, *others = (resolved(Spec([task], str(tmp_path / folder)))[0].items for folder in folders)
    assert clean and others == [clean] * 3


def test_the_hubs_shards_are_one_split_and_none_may_be_missing(tmp_path):
    for i in range(2):
        pd.DataFrame({"q": [i]}).to_parquet(tmp_path / f"test-0000{i}-of-00002.parquet")
    assert read_splits(tmp_path, []) == {"test": [{"q": 0}, {"q": 1}]}
    (tmp_path / "test-00000-of-00002.parquet").unlink()
    with pytest.raises(ValueError, match="holds 1 files of the test split, which has 2"):
        read_splits(tmp_path, [])


def test_another_tasks_sheet_gets_its_lists_and_indices_back(tmp_path):
    (tmp_path / "test.csv").write_text("q;choices;label\n7;['a', 'b'];1.0\n")
    assert read_splits(tmp_path, []) == {"test": [{"q": "7", "choices": ["a", "b"], "label": 1}]}


CITIES = ["Rome", "Oslo", "Bern", "Riga"]


def columns(*names):
    return dict(zip(names, CITIES, strict=True))


@pytest.mark.parametrize(
    ("choices", "answers"),
    [
        (columns("option1", "option2", "option3", "option4"), [1, 3, 2]),
        (columns("option1", "option2", "option3", "option4"), [0, 2, 1]),
        (columns("Option 1", "Option 2", "Option 3", "Option 4"), [1.0, 3.0, 2.0]),
        (columns("option1", "option2", "option3", "option4"), ["option1", "option3", "option2"]),
        (columns("ending0", "ending1", "ending2", "ending3"), [0, 2, 1]),
        (columns("1", "2", "3", "4"), [1, 3, 2]),
        (columns("(A)", "(B)", "(C)", "(D)"), ["(A)", "c.", "B)"]),
        (columns("answer_a", "answer_b", "answer_c", "answer_d"), ["A", "C", "B"]),
        ({"choices": CITIES}, [0.0, 2.0, 1.0]),
        ({"choices": CITIES[:3]}, [1, 3, 2]),
        ({"options": columns(*"ABCD")}, ["A", "C", "B"]),
        ({"choices": {"text": CITIES, "label": list("1234")}}, [1, 3, 2]),
    ],
    ids=str,
)
def test_every_spelling_of_a_key_means_the_same_choice(tmp_path, caplog, choices, answers):
    frame = pd.DataFrame([{"question": "Where?", **choices, "answer": answer} for answer in answers])
    frame.to_csv(tmp_path / "quiz.csv", index=False)
    frame.to_parquet(tmp_path / "quiz.parquet")
    for name in ("quiz.csv", "quiz.parquet"):
        items = task_from(tmp_path / name).items
        assert [item.requests[item.target].answer for item in items] == [" Rome", " Bern", " Oslo"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("row", "target"),
    [
        ({"choices": ["2", "3", "4"], "answer": 3}, 1),
        ({"distractor1": "x", "answer": "y"}, ["y"]),
        ({"answers": CITIES, "answer": "Rome"}, ["Rome"]),
        ({"answer": ["['a', 'b']"]}, ["['a', 'b']"]),
        ({"answer": "['a', 'b']"}, None),
    ],
)
def test_an_unusual_answer_is_read_or_refused(tmp_path, row, target):
    write_rows(tmp_path / "quiz.jsonl", [{"question": "q"} | row])
    if target is None:
        with pytest.raises(ValueError, match="one text or several"):
            task_from(tmp_path / "quiz.jsonl")
    else:
        assert task_from(tmp_path / "quiz.jsonl").items[0].target == target


def test_several_right_answers_as_pandas_writes_them(tmp_path):
    answers = [["Rome", "Roma"], pd.Series(["Rome", "Roma"], dtype=object).to_numpy(), "[1, 2]"]
    pd.DataFrame({"question": "q", "answer": answers}).to_csv(tmp_path / "quiz.csv")
    assert [item.target for item in task_from(tmp_path / "quiz.csv").items] == [
        *[["Rome", "Roma"]] * 2,
        ["[1, 2]"],
    ]


def test_messages_are_a_prompt(tiny_chat):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]
    (item,) = acfg.evaluate(tiny_chat, [{"messages": messages, "choices": ["a", "b"], "answer": "B"}], None).items
    expected = acfg.loglikelihood(tiny_chat, [(messages, "a"), (messages, "b")], None)
    assert [each["value"] for each in item["outputs"]] == pytest.approx([each.value for each in expected], abs=1e-4)


@pytest.mark.parametrize("form", [dict, pa.table, lambda table: {"rows": table}, lambda table: [table]])
def test_columns_in_memory_are_a_task(form):
    assert named_tasks(form({name: [row[name] for row in QUIZ] for name in QUIZ[0]})) == (["rows"], {"rows": QUIZ})
