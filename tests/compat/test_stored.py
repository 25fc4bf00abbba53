"""The run folders, configs, answer files and trace pages that the releases wrote."""

import shutil
import sys

import pytest

import acfg

from . import v0_1, v0_2, v0_3
from .support import (
    assert_keeps,
    assert_keeps_order,
    command,
    json_lines,
    page_data,
    read_csv,
    read_json,
    run_eval,
    write_answers,
)

SPREADSHEETS = ("report.csv", "report-comparisons.csv", "report-flipped.csv")
COSTS = {"passes": int, "seconds": float, "together": bool}  # of new work, they may differ
# The folders with answers that a correction in the changelog changed, and how many those are.
CORRECTED = {(v0_1, "options"): 8, (v0_1, "sampled"): None, (v0_2, "near"): 2, (v0_2, "speeds"): 8, (v0_3, "reward"): 2}
# A user's code is hashed by its bytecode, which differs between versions of Python.
WITH_USERS_CODE = {"config", "samplers", "classes", "suffixes", "reward", "own"}


def cases(table, releases=(v0_1, v0_2, v0_3), skip=(), hashes_code=True):
    other_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="recorded with Python 3.11")
    found = []
    for release in releases:
        for name in getattr(release, table):
            marks = [other_python] if hashes_code and release is not v0_1 and name in WITH_USERS_CODE else []
            if (release, name) not in skip:
                found.append(pytest.param(release, name, id=f"{release.FOLDER.name}-{name}", marks=marks))
    return pytest.mark.parametrize(("release", "name"), found)


def results_of(folder):
    items = json_lines((folder / "items.jsonl").read_text(encoding="utf-8"))
    return read_json(folder / "results.json") | {"items.jsonl": items}


def answers_of(folder):
    lines = [line for path in folder.glob("answers/*.jsonl") for line in json_lines(path.read_text(encoding="utf-8"))]
    return sorted((line for line in lines if "key" in line), key=lambda line: line["key"])


def earlier_files(folder):
    return {path: path.read_bytes() for path in folder.glob("earlier/*/*")}


def as_run_again(released):
    """Versions and the engine's revision may rise."""
    environment = dict.fromkeys(released["environment"], object) | {"versions": {"acfg": str, "torch": str}}
    return corrected(released) | {"environment": environment, "revision": int}


def corrected(value):
    """An answer that our reading or stop rule may have lost now counts as unparsed. What did then, still does."""
    if isinstance(value, dict):
        may_rise = "unparsed" in value and value["unparsed"] is not None and not value["unparsed"]
        return {key: corrected(each) for key, each in value.items()} | ({"unparsed": int} if may_rise else {})
    return [corrected(each) for each in value] if isinstance(value, list) else value


def at_any_cost(value):
    if isinstance(value, dict):
        return {key: COSTS.get(key) or at_any_cost(each) for key, each in value.items()}
    return [at_any_cost(each) for each in value] if isinstance(value, list) else value


def take_results(folder):
    released = results_of(folder)
    (folder / "results.json").unlink()
    (folder / "items.jsonl").unlink()
    return released


def still_valid(rows):
    """Equal cost has a new rule, and a sampler is now compared with the default one, wherever that is listed."""
    for row in rows:
        if (
            "guidance_against" not in row
            or row["guidance"] != row["guidance_against"]
            or "sampler=" not in row["against"]
        ):
            # With samplers there are now more comparisons, which raises the number of items that each needs.
            changed = ("equal_cost", "items_needed") if "sampler=" in row.get("against", "") else "equal_cost"
            yield {name: object if name.startswith(changed) else cell for name, cell in row.items()}


def assert_reports_and_grades(folder):
    for model in ("model", "weak", "sdar"):
        shutil.rmtree(model, ignore_errors=True)
    stored = results_of(folder)
    run = acfg.open_run(folder)
    assert_keeps({"rows": run.rows, "items": run.items}, {"rows": stored["rows"], "items": stored["items.jsonl"]})
    command("report", folder, "--out", "written")
    for file in SPREADSHEETS:
        if released := read_csv(folder / file):
            current = read_csv(folder.parents[1] / "written" / file)
            assert_keeps_order(current[0], released[0])
            assert_keeps({"rows": current}, {"rows": list(still_valid(released))})

    answers, earlier, results = answers_of(folder), earlier_files(folder), take_results(folder)
    command("grade", folder, "--allow-unsafe-code")
    assert_keeps(results_of(folder), corrected(results))
    assert (answers_of(folder), earlier_files(folder)) == (answers, earlier)


@cases("RUNS", hashes_code=False)
def test_open_report_and_grade_without_the_model(enter, release, name):
    assert_reports_and_grades(enter(release) / "folders" / name)


@cases("RUNS", skip=CORRECTED)
def test_resume_computes_nothing(enter, release, name):
    folder = enter(release) / "folders" / name
    manifest, answers, earlier = read_json(folder / "run.json"), answers_of(folder), earlier_files(folder)
    results = take_results(folder)
    run_eval(release, name, folder)
    assert (answers_of(folder), earlier_files(folder)) == (answers, earlier)
    assert_keeps(results_of(folder), as_run_again(results))
    assert_keeps(read_json(folder / "run.json"), as_run_again(manifest))


@cases("RUNS", skip=CORRECTED)
def test_a_new_run_has_the_keys_and_results_of_the_release(enter, release, name):
    root = enter(release)
    folder = root / "folders" / name
    run_eval(release, name, "new")
    # The first release's likelihoods have the keys of the first revision. Users' code now has the row in its keys.
    if release is not v0_1 and name not in WITH_USERS_CODE:
        assert {each["key"] for each in answers_of(root / "new")} <= {each["key"] for each in answers_of(folder)}
    assert_keeps(results_of(root / "new"), as_run_again(at_any_cost(results_of(folder))))


@pytest.mark.parametrize(("release", "name"), [case for case, count in CORRECTED.items() if count])
def test_resume_computes_only_what_a_correction_changed(enter, release, name):
    folder = enter(release) / "folders" / name
    answers, released = answers_of(folder), results_of(folder)
    run_eval(release, name, folder)
    assert len(answers_of(folder)) == len(answers) + CORRECTED[release, name]
    (archive,) = folder.glob("earlier/*")
    assert results_of(archive) == released
    results = take_results(folder)
    command("grade", folder)
    assert results_of(folder) == results


def test_a_run_from_python(enter):
    folder = enter(v0_3) / "folders/python"
    answers, results = answers_of(folder), results_of(folder)
    v0_3.evaluated(folder)
    assert answers_of(folder) == answers and not earlier_files(folder)
    assert_keeps(results_of(folder), as_run_again(results))
    assert_reports_and_grades(folder)


def test_report_replaces_the_one_that_the_release_left(enter):
    fixtures = enter(v0_1)
    folder = fixtures / "folders/dream"
    printed = fixtures / "printed.csv"
    printed.write_text(command("report", folder, "--format", "csv"), encoding="utf-8")
    for path in (printed, folder / "report.csv"):
        assert_keeps({"rows": read_csv(path)}, {"rows": read_csv(v0_1.FOLDER / "folders/dream/report.csv")})
    assert (folder / "report.html").exists()


def test_resume_sampled_likelihoods(enter):
    """The release gave every item the same draws. Those answers alone are computed again, and its results are kept."""
    fixtures = enter(v0_1)
    folder = fixtures / "folders/sampled"
    released, answers = results_of(folder), answers_of(folder)
    assert "same maskings for every item" in command("report", folder, "--out", "written")
    run_eval(v0_1, "sampled", folder)
    outputs = [output for item in released["items.jsonl"] for output in item["outputs"]]
    sampled = [output for output in outputs if "candidate" in output and 2 ** output["tokens"] - 1 > 4]
    assert 0 < len(sampled) < len(outputs) and len(answers_of(folder)) == len(answers) + len(sampled)
    (archive,) = folder.glob("earlier/*")
    assert results_of(archive) == released
    assert "same maskings" not in command("report", folder, "--out", "written")


def test_earlier_settings_reuse_their_answers(enter):
    fixtures = enter(v0_1)
    folder = fixtures / "folders/own"
    (archive,) = folder.glob("earlier/*")
    first, last, answers = results_of(archive), results_of(folder), answers_of(folder)
    command("eval", *v0_1.EARLIER_OWN_RUN.split(), "--out", folder)
    assert answers_of(folder) == answers
    assert_keeps(results_of(folder), as_run_again(first))
    (new_archive,) = set(folder.glob("earlier/*")) - {archive}
    assert results_of(new_archive) == last
    assert results_of(archive) == first


def test_an_unfinished_run_computes_only_what_it_lacks(enter):
    fixtures = enter(v0_1)
    folder = fixtures / "folders/dream"
    answers = answers_of(folder)
    (file,) = folder.glob("answers/*.jsonl")
    header, *lines = file.read_text().splitlines(keepends=True)
    file.write_text(header + "".join(lines[:-1]))
    (folder / "results.json").unlink()
    (folder / "items.jsonl").unlink()

    with pytest.raises(AssertionError, match="exited with 2"):
        command("grade", folder)
    ungraded = [{"task": "countdown_generated", "guidance": "adaptive", "reason": str}]
    assert_keeps(read_json(folder / "results.json"), {"ungraded": ungraded})

    run_eval(v0_1, "dream", folder)
    assert_keeps(answers_of(folder), at_any_cost(answers))
    (new_file,) = set(folder.glob("answers/*.jsonl")) - {file}
    assert_keeps(json_lines(new_file.read_text())[0], {"format_version": 1, "environment": dict})


def test_trace_page_of_the_command(enter):
    fixtures = enter(v0_1)
    command(*v0_1.TRACED, "--trace", "new.html")
    assert_keeps(page_data(fixtures / "new.html"), page_data(v0_1.FOLDER / "trace.html"))


def test_trace_page_of_the_library(model, tmp_path):
    (result,) = acfg.generate(model, "Hi é", acfg.Adaptive(2.0), chat=False, length=4, trace=True)
    result.trace.save(tmp_path / "new.html")
    assert_keeps(page_data(tmp_path / "new.html"), page_data(v0_1.FOLDER / "trace.html"))


def test_a_tuned_run_that_ended_after_its_first_stage_is_finished(enter):
    folder = enter(v0_2) / "folders/tuned"
    answers, results = answers_of(folder), take_results(folder)
    _, second_stage = sorted(folder.glob("answers/*.jsonl"))
    second_stage.unlink()
    run_eval(v0_2, "tuned", folder)
    assert_keeps(answers_of(folder), at_any_cost(answers))
    assert_keeps(results_of(folder), as_run_again(at_any_cost(results)))


def test_report_knows_the_files_of_the_release_by_their_digests(enter):
    folder = enter(v0_2) / "folders/tuned"
    released = (folder / "report.md").read_bytes()
    (folder / "report.md").write_bytes(edited := released + b"My own note.\n")
    with pytest.raises(AssertionError, match="exited with 2"):
        command("report", folder)
    assert (folder / "report.md").read_bytes() == edited

    (folder / "report.md").write_bytes(released)
    command("report", folder)
    assert (folder / "report.html").exists() and not list(folder.glob("*.bak"))
    assert_keeps(read_json(folder / ".acfg-report.json"), {"format_version": 1, "files": {"report.md": list}})


@cases("RUNS", (v0_2, v0_3), skip=CORRECTED)
def test_a_printed_config_repeats_its_run(enter, release, name):
    root = enter(release)
    folder = root / "folders" / name
    (root / "now.yaml").write_text(command("config", folder), encoding="utf-8")
    answers, rows = answers_of(folder), results_of(folder)["rows"]
    for config in (root / "now.yaml", *root.glob(f"configs/{name}.yaml")):  # this version's, and the release's
        take_results(folder)
        command("eval", "--config", config, "--device", "cpu", "--out", folder)
        assert answers_of(folder) == answers
        assert_keeps(results_of(folder), corrected({"rows": rows}))


@cases("ANSWER_FILES", (v0_2, v0_3))
def test_answer_file(enter, release, name):
    fixtures = enter(release)
    path = fixtures / "answers" / f"{name}.jsonl"
    released = path.read_bytes()
    write_answers(release, name, path)
    assert path.read_bytes() == released

    first_line = released.splitlines(keepends=True)[0]
    path.write_bytes(released[: len(first_line) + 30])  # as a kill leaves it
    write_answers(release, name, path)
    assert path.read_bytes().startswith(first_line)
    write_answers(release, name, "new.jsonl")
    for written in (path, fixtures / "new.jsonl"):
        lines = json_lines(written.read_text(encoding="utf-8"))
        assert_keeps(lines, json_lines(released.decode()))
        assert all(next(iter(line)) == "acfg" for line in lines)
