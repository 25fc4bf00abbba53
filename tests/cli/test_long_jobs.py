"""`generate --input` streams, and `--out` resumes."""

import json
from contextlib import ExitStack

import pytest

import acfg
from acfg.cli.generate import AnswerFile
from acfg.cli.terminal import print_json
from tests.support import counting, write_rows

ROWS = [{"id": i, "prompt": f"Prompt {i}", "acfg": "mine"} for i in range(5)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def generate(cli, tiny, tmp_path, monkeypatch):
    load = acfg.load
    monkeypatch.setattr(acfg, "load", lambda name, **options: tiny if name == "tiny" else load(name, **options))

    def run(*flags, rows=ROWS):
        write_rows(tmp_path / "prompts.jsonl", rows)
        settings = ["--model", "tiny", "--length", 2, "--temperature", 1, "--guidance", "none", "--no-stop-at-eos"]
        return cli("generate", "--input", tmp_path / "prompts.jsonl", *settings, *flags)

    return run


def test_the_first_answer_does_not_wait_for_the_last_prompt(generate, tiny, monkeypatch):
    passes, encode, passes_before = counting(tiny, monkeypatch), tiny.tokenizer.encode, {}

    def recording_encode(text):
        passes_before[text] = len(passes)
        return encode(text)

    monkeypatch.setattr(tiny.tokenizer, "encode", recording_encode)
    assert generate("--batch-size", 1)[0] == 0 and passes_before["Prompt 4"] >= 4


def test_a_bad_row_loses_nothing_and_is_resumed_once_corrected(generate, out):
    bad = [*ROWS[:3], {"prompt": "x" * 5000}, ROWS[4]]
    status, output, errors = generate(rows=bad)
    assert status == 2 and "line 4: the input is too long" in errors
    assert output.split("\n")[:-1] == generate()[1].split("\n")[:3]
    assert generate("--out", out, rows=bad)[0] == 2
    assert "5 answers are in" in (errors := generate("--out", out)[2]) and "3 were there already" in errors


def test_a_file_cut_anywhere_is_completed_with_only_the_missing_work(generate, out, tiny, monkeypatch):
    assert generate("--out", out, "-n", 2)[:2] == (0, "")
    whole = out.read_bytes()
    records = [json.loads(line) for line in whole.splitlines()]
    printed = [json.loads(line) for line in generate("--json", "-n", 2)[1].splitlines()]
    for record in records:
        record["acfg"] = record.pop("input_acfg")
    assert records == printed
    passes, third = counting(tiny, monkeypatch), len(b"".join(whole.splitlines(keepends=True)[:3]))
    for size, kept in {0: 0, 4: 0, third - 2: 2, third - 1: 3, third: 3, third + 50: 3, len(whole): 10}.items():
        out.write_bytes(whole[:size])
        passes.clear()
        assert generate("--out", out, "-n", 2, "--batch-size", 1)[0] == 0  # in a batch, equal passes run once
        assert out.read_bytes() == whole and len(passes) == 2 * (10 - kept)


def test_answers_of_another_run_are_neither_reused_nor_lost(generate, out, weak_folder):
    generate("--out", out)
    before = out.read_bytes()
    for flags, rows, cause in [
        (["--model", weak_folder], ROWS, "another model"),
        (["--guidance", "static"], ROWS, "another guidance"),
        (["--seed", 1], ROWS, "other settings"),
        ([], [ROWS[0], ROWS[1] | {"prompt": "Edited"}, *ROWS[2:]], "line 2: it comes from another row"),
        ([], ROWS[:2], "more answers than the 2 asked for"),
    ]:
        status, _, errors = generate("--out", out, *flags, rows=rows)
        assert status == 2 and cause in errors and out.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "was not written by acfg"),
        ('{"prompt": "a", "text": "b"}\n', "was not written by acfg"),
        ('{"acfg": {"format_version": 2}}\n', "has format version 2"),
    ],
)
def test_a_file_that_acfg_did_not_write_is_refused_before_the_model_loads(generate, out, content, cause):
    out.write_text(content)
    status, _, errors = generate("--out", out, "--model", "./not-loaded")
    assert status == 2 and cause in errors and out.read_text() == content


def test_two_jobs_cannot_write_one_file(generate, out):
    with ExitStack() as stack:
        AnswerFile(out, stack)
        status, _, errors = generate("--out", out)
        assert status == 2 and "another acfg generate is writing" in errors
    assert generate("--out", out)[0] == 0


def test_json_output_is_json(generate, capsys):
    _, output, errors = generate("--json", rows=[{"prompt": "a", "choices": [float("nan")]}])
    assert '"choices": [null]' in output and "Not shown to the model: choices" in errors
    print_json({"value": float("-inf"), "more": [{"stderr": float("nan")}]})
    assert capsys.readouterr().out == '{"value": null, "more": [{"stderr": null}]}\n'


def test_another_failure_is_not_blamed_on_the_file(generate, out, monkeypatch):
    def fail(*_):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("acfg.sampling.scheduler.Scheduler.step", fail)
    status, _, errors = generate("--out", out)
    assert status == 2 and "Cannot allocate memory" in errors and "cannot be written" not in errors
