"""The run folders, configs and answer files that the release wrote."""

import shutil

import pytest

from ..support import assert_keeps, assert_keeps_order, command, json_lines, read_csv, read_json
from ..test_stored import SPREADSHEETS, answers_of, as_run_again, at_any_cost, corrected, results_of
from . import calls


def take_results(folder):
    released = results_of(folder)
    (folder / "results.json").unlink()
    (folder / "items.jsonl").unlink()
    return released


@pytest.mark.parametrize("name", calls.RUNS | calls.NEAR_RUNS)
def test_report_and_regrade_without_the_model(fixtures, name):
    folder = fixtures / "folders" / name
    for model in ("model", "weak", "sdar"):
        shutil.rmtree(fixtures / model)
    command("report", folder, "--out", "written")
    for file in SPREADSHEETS:
        if released := read_csv(folder / file):
            current = read_csv(fixtures / "written" / file)
            assert_keeps({"rows": current}, {"rows": released})
            assert_keeps_order(current[0], released[0])

    answers, results = answers_of(folder), take_results(folder)
    command("grade", folder)
    assert_keeps(results_of(folder), corrected(results))
    assert answers_of(folder) == answers


@pytest.mark.parametrize("name", calls.RUNS)
def test_resume_computes_nothing(fixtures, name):
    folder = fixtures / "folders" / name
    manifest, answers, results = read_json(folder / "run.json"), answers_of(folder), take_results(folder)
    calls.run_eval(name, folder)
    assert answers_of(folder) == answers
    assert not (folder / "earlier").exists()
    assert_keeps(results_of(folder), as_run_again(results))
    assert_keeps(read_json(folder / "run.json"), as_run_again(manifest))


@pytest.mark.parametrize(("name", "corrected_settings"), [("near", 1), ("speeds", 4)])
def test_resume_computes_only_what_the_correction_of_near_changed(fixtures, name, corrected_settings):
    folder = fixtures / "folders" / name
    answers = answers_of(folder)
    assert ("named speeds stood for other" in command("config", folder)) == (name == "speeds")
    calls.run_eval(name, folder)
    assert len(answers_of(folder)) == len(answers) + 2 * corrected_settings
    assert read_json(folder / "run.json")["revision"] == 3 and len(list(folder.glob("earlier/*/results.json"))) == 1
    results = take_results(folder)
    command("grade", folder)
    assert results_of(folder) == results


@pytest.mark.parametrize("name", ["config", "seeds", "blocks"])  # test_library.py repeats the tuned run
def test_a_new_run_writes_what_the_release_wrote(fixtures, name):
    calls.run_eval(name, "new")
    assert_keeps(results_of(fixtures / "new"), as_run_again(at_any_cost(results_of(fixtures / "folders" / name))))


def test_a_tuned_run_that_ended_after_its_first_stage_is_finished(fixtures):
    folder = fixtures / "folders/tuned"
    answers, results = answers_of(folder), take_results(folder)
    _, second_stage = sorted(folder.glob("answers/*.jsonl"))
    second_stage.unlink()
    calls.run_eval("tuned", folder)
    assert_keeps(answers_of(folder), at_any_cost(answers))
    assert_keeps(results_of(folder), as_run_again(at_any_cost(results)))


@pytest.mark.parametrize("name", ["tuned", "config"])
@pytest.mark.parametrize("printed_by", ["the release", "this version"])
def test_a_printed_config_repeats_its_run(fixtures, name, printed_by):
    folder, config = fixtures / "folders" / name, fixtures / "configs" / f"{name}.yaml"
    if printed_by == "this version":
        config.write_text(command("config", folder), encoding="utf-8")
    answers, results = answers_of(folder), take_results(folder)
    command("eval", "--config", config, "--device", "cpu", "--out", folder)
    assert answers_of(folder) == answers
    assert_keeps(results_of(folder), corrected({"rows": results["rows"]}))


def test_report_knows_the_files_of_the_release_by_their_digests(fixtures):
    folder = fixtures / "folders/tuned"
    released = (folder / "report.md").read_bytes()
    (folder / "report.md").write_bytes(edited := released + b"My own note.\n")
    with pytest.raises(AssertionError, match="exited with 2"):
        command("report", folder)
    assert (folder / "report.md").read_bytes() == edited

    (folder / "report.md").write_bytes(released)
    command("report", folder)
    assert (folder / "report.html").exists() and not list(folder.glob("*.bak"))
    assert_keeps(read_json(folder / ".acfg-report.json"), {"format_version": 1, "files": {"report.md": list}})


@pytest.mark.parametrize("name", calls.ANSWER_FILES)
def test_answer_file(fixtures, name):
    path = fixtures / "answers" / f"{name}.jsonl"
    released = path.read_bytes()
    calls.write_answers(name, path)
    assert path.read_bytes() == released

    first_line = released.splitlines(keepends=True)[0]
    path.write_bytes(released[: len(first_line) + 30])  # as a kill leaves it
    calls.write_answers(name, path)
    assert path.read_bytes().startswith(first_line)
    calls.write_answers(name, "new.jsonl")
    for written in (path, fixtures / "new.jsonl"):
        lines = json_lines(written.read_text(encoding="utf-8"))
        assert_keeps(lines, json_lines(released.decode()))
        assert all(next(iter(line)) == "acfg" for line in lines)
