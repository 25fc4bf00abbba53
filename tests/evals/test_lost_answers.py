"""If our parsing or a stop string may have lost an answer, it is scored correctly or counted as unparsed."""

import pytest

import acfg
from acfg.evals.spec import Spec
from acfg.evals.tasks.matching import grade_text
from acfg.evals.tasks.planning import Planning
from acfg.evals.tasks.task import Item
from tests.support import reciting, resolved, write_rows

EOS = 256


def outcome(score):
    return "right" if score.value else "unparsed" if score.unparsed else "wrong"


@pytest.mark.parametrize(
    ("key", "expected", "texts"),
    [
        ("D", "right", ["D. Lisbon", "D", " (D)", "d) Lisbon", "**D**", "**D.** Lisbon", "Answer: D", "D - Lisbon"]),
        ("D", "right", ["The answer is D.", "The correct answer is (D) Lisbon", "D: Lisbon\nQuestion:"]),
        ("D", "wrong", ["C. Madrid", "(B)", "The answer is A."]),
        ("D", "unparsed", ["Lisbon", "I would pick D", "D. Lisbon C. Madrid", "A. Rome B. Oslo C. Bern D. Lisbon"]),
        (
            "A",
            "unparsed",
            ["A city in Spain", "A. Rome\nB. Oslo\nAnswer: B", "A: The answer is B", "A) no, the answer is B"],
        ),
        ("B", "unparsed", ["A. Rome\nB. Oslo\nAnswer: B", "A: The answer is B"]),
        ("A", "right", ["A. Rome\nQuestion: Next?\nAnswer: B", "A. The answer is a city"]),
        ("B", "right", ["B. Vitamin C.", "**B. vitamin C.**", "B) Hepatitis A.\nIt is a virus."]),
        ("B", "right", ["B. Vitamin C. It prevents scurvy.", "B. Blood type A."]),
        ("A", "unparsed", ["A. No wait C.", "A. I meant C.", "A. Sorry, make that C.", "A. Also C."]),
        ("B", "unparsed", ["B. No, it is C.", "B. Rome or C.", "B. Vitamin C.\nC. Vitamin D."]),
        ("1.5", "wrong", ["1.0.5", "1.5.0", "1.05"]),
        ("10.0.0.1", "wrong", ["10.1", "10.0.1"]),
        ("1,2,345", "wrong", ["1,2345"]),
        ("102", "wrong", ["10²"]),
        ("1234000", "right", ["1,234,000", "1,234,000.00."]),
        ("x", "unparsed", ["x - 1"]),
        ("(D)", "right", ["D", "D. Lisbon", "(D)"]),
        ("D. Lisbon", "unparsed", ["D", "Lisbon"]),
        ("Paris", "right", ['"Paris"', "**Paris**.", "Paris!", "Answer: Paris", "The answer is Paris."]),
        ("Paris", "unparsed", ["It is Paris.", "Let me see.\nParis", "Paris, France"]),
        ("Paris", "wrong", ["Lyon", "Par", "Parisian"]),
        ("5", "right", ["$5", "$5.00", "+5", "Five.", "\u20ac5"]),
        ("5", "unparsed", ["5 apples", "It costs $5."]),
        ("5", "wrong", ["15", "5.5", "-5", "-$5", "$-5", "\u22125", "minus 5", ".5", "1/5", "5/2", "2^5", "5\u00bd"]),
        ("5", "wrong", ["5 000", "5 million", "5:30", "5e3", "5 1/2", "5\u00b2"]),
        ("-5", "right", ["-$5", "$-5", "\u22125", "negative 5"]),
        ("$5", "right", ["5"]),
        ("$5", "wrong", ["\u20ac5", "-$5"]),
        ("0.5", "right", [".5", "0.50"]),
        ("1500", "right", ["1\u202f500", "1,500.0"]),
        ("A", "right", ["A. World War I.", "A. Henry V.", "A. Malcolm X. He led it."]),
        ("B", "right", ["B. E. coli", "B. C. elegans"]),
        ("She has 9 + 9.\n#### 18", "right", ["18", "$18", "9 and 9 make 18.\n#### 18", "So:\nThe answer is 18."]),
        ("She has 9 + 9.\n#### 18", "wrong", ["9", "#### 19"]),
        ("9 * 2 = 18. The answer is 18.", "right", ["18", "She sells 9. So the answer is 18."]),
        (r"So $\boxed{\frac{\sqrt{3}}{2}}$.", "right", [r"It is \boxed{\frac{\sqrt{3}}{2}}", r"\frac{\sqrt{3}}{2}"]),
        ("1000", "right", [r"\boxed{1{,}000}", "#### 1,000"]),
        ("5", "wrong", [r"-\$5", r"\frac{5}{6}", r"\sqrt{5}"]),
        ("50%", "unparsed", ["50"]),
        ("1945", "unparsed", ["1939\u20131945"]),
        ("x 1", "wrong", ["x +1"]),
        ("A", "unparsed", ["A. No wait, the answer is E"]),
        ("So it is $\\boxed{\\frac{1}{2}}$.", "right", ["\\frac{1}{2}", "We get \\boxed{\\frac{1}{2}}"]),
        ("12\n34", "right", ["12\n34", "12\n34\nDone"]),
    ],
)
def test_answer_matching(key, expected, texts):
    for text in texts:
        exact, _ = grade_text(Item("1", [], [key], ""), {"text": text, "finish_reason": "stop"})
        assert outcome(exact) == expected, text


@pytest.mark.parametrize("gap", [" ", "\n"])
@pytest.mark.parametrize("choice", ["John F. Kennedy", "E. coli", "Vitamin C"])
def test_a_letter_in_a_choices_own_text_is_no_label(gap, choice):
    item = Item("1", [], ["B"], gap.join(["Which?", "A. This", f"B. {choice}", "C. That"]))
    assert outcome(grade_text(item, {"text": f"B. {choice}. I am sure."})[0]) == "right"
    assert outcome(grade_text(item, {"text": f"B. {choice} C. That"})[0]) == "unparsed"


@pytest.mark.parametrize("text", ["A city in Spain", "B. It is a city"])
def test_an_article_is_not_the_choice_a(text):
    assert grade_text(Item("1", [], ["A"], ""), {"text": text})[1].value == 0


@pytest.mark.parametrize(
    ("text", "end", "counts"),
    [
        ("\n\nParis", [], {"empty": 1, "unparsed": 1, "cut_off": 0}),
        ("It is this one:\n\nParis", [], {"empty": 0, "unparsed": 1, "cut_off": 0}),
        ("The answer is\n\nParis", [], {"unparsed": 1}),
        ("Let me think.\n\nParis", [], {"unparsed": 1}),
        ("Par", [], {"empty": 0, "unparsed": 1, "cut_off": 1}),
        ("", [EOS], {"empty": 1, "unparsed": 0, "cut_off": 0}),
        ("Lyon\n\nParis", [], {"empty": 0, "unparsed": 0, "cut_off": 0}),
    ],
)
def test_stop_rules(tiny, text, end, counts):
    ids = tiny.tokenizer.encode(text) + end
    run = acfg.evaluate(reciting(tiny, ids), [{"question": "Capital?", "answer": "Paris"}], None, length=len(ids))
    assert run.rows[0]["value"] == 0 and counts.items() <= run.rows[0].items()


@pytest.mark.parametrize(
    ("text", "how", "expected"),
    [
        ("44-15=29", {"stop_string": True}, "unparsed"),  # one equation a line
        ("44-15=29,79-29=5", {"finish_reason": "length"}, "unparsed"),
        ("44-15=29", {"finish_reason": "stop"}, "wrong"),  # the model ended it
        ("44-15=30", {"stop_string": True}, "wrong"),
        ("44-15=29,79+29=108", {"finish_reason": "length"}, "wrong"),
        ("44-15=29,79-29=50", {"finish_reason": "length"}, "right"),
    ],
)
def test_countdown_cut_short(text, how, expected):
    task = Planning("countdown_generated:3", Spec(limit=1))
    assert outcome(task._score("15,44,79,50", {"text": text} | how)) == expected


def test_a_harness_task_keeps_its_score_and_is_flagged(tiny, tmp_path):
    write_rows(
        tmp_path / "data/mine/test.jsonl",
        [{"q": "Capital?", "a": "As the map shows. #### Paris"}, {"q": "Other?", "a": "Rome"}],
    )
    task = "dataset_path: none, test_split: test, output_type: generate_until, doc_to_text: q, doc_to_target: a"
    (tmp_path / "mine.yaml").write_text(f"{{task: mine, {task}}}")
    ids = tiny.tokenizer.encode(" Paris.")
    options = {"data_dir": tmp_path / "data", "include_path": tmp_path, "length": len(ids)}
    (row,) = acfg.evaluate(reciting(tiny, ids), "mine", None, **options).rows
    assert (row["value"], row["unparsed"]) == (0, 1)


def test_a_right_choice_that_is_listed_twice_is_right(tiny):
    rows = [{"prompt": "Pick: ", "choices": ["x", "x", "y"], "answer": "B"}]
    assert acfg.evaluate(reciting(tiny, tiny.tokenizer.encode("x")), rows, None).rows[0]["value"] == 1


def test_unused_columns_are_named_and_a_repeat_of_an_example_is_not_scored(tiny):
    rows = [
        {"question": text, "answer": "Rome", "answer1": "Roma", "answer2": "Rom"} for text in ("Is?", "is?", "Was?")
    ]
    with pytest.warns(UserWarning, match="not shown to the model: answer1, answer2"):
        run = acfg.evaluate(tiny, rows, None, shots=1, length=1)
    assert run.rows[0]["metric"] == "exact_match" and [item["item"] for item in run.items] == ["3"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"question": f"{i}?", "choices": list("wxyz"), "answer": i % 3 + 1} for i in range(9)], "from 0 or from 1"),
        ([{"question": "?", "A": "x", "B": "y", "D": "z", "answer": "A"}], "D may hold choices"),
        ([{"question": "?", "first": "x", "second": "y", "answer": "B"}], "first, second may hold choices"),
        ([{"question": "?", "candidates": ["x", "y"], "answer": 1}], "candidates may hold choices"),
        ([{"question": "?", "answer": "word " * 70}], "more words than the 64 tokens"),
        ([{"question": "?", "answer": "One.\n\nTwo."}], "holds the stop string"),
    ],
)
def test_references_are_checked_before_the_run(tiny, rows, cause):
    with pytest.raises(ValueError, match=cause):
        acfg.evaluate(tiny, rows, None)


@pytest.mark.parametrize(
    "more",
    [
        {"answer1": "Rome", "answer2": "Roma"},
        {"op1": "3", "op2": "4"},
        {"sol1": "By the map", "sol2": "By heart"},
        {"endings": "-um"},
        {"question#": "7"},
    ],
    ids=str,
)
def test_columns_that_are_only_named_like_choices_give_a_generation_task(more):
    (task,) = resolved(Spec(["mine"], rows={"mine": [{"prompt": "Capital?", "answer": "Rome"} | more]}))
    assert (task.items[0].requests[0].kind, task.unused) == ("generation", list(more))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Capital? (A)Paris (B)Rome", "one": 1, "two": 2},
        {"prompt": "Which blood type?", "id": 1, "source": "x"},
    ],
)
def test_a_letter_as_answer_beside_other_columns_is_no_missed_choice(row):
    (task,) = resolved(Spec(["mine"], rows={"mine": [row | {"answer": "A"}]}))
    assert task.is_generation
