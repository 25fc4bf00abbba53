import csv
import io
import json
import re
import shutil
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest

from acfg.cli import main

PLACEHOLDER = "@FIXTURES@"  # stands for the absolute path of the folder that the runs were made in
GROWING_LISTS = ("rows", "scores")  # a later version may add a metric


def command(*arguments):
    """Runs `acfg` in this process, and returns its standard output. It must succeed."""
    with patch("sys.argv", ["acfg", *map(str, arguments)]), redirect_stdout(io.StringIO()) as output:
        try:
            main()
        except SystemExit as exit:
            assert not exit.code, f"acfg exited with {exit.code}"
    return output.getvalue()


def run_eval(release, name, out):
    command("eval", *release.RUNS[name].split(), "--out", out)


def write_answers(release, name, out):
    command("generate", "--device", "cpu", *release.ANSWER_FILES[name].split(), "--out", out)


def recorded(release, name):
    return read_json(release.FOLDER / "results" / f"{name}.json")


def copy_fixtures(source, target, old, new):
    """Copies a folder, with `new` in place of `old` in its runs and configs."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for path in [*target.glob("folders/**/*.json*"), *target.glob("configs/*.yaml")]:
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [{name: _number_or_text(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def _number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def page_data(path):
    script = re.search(r'<script[^>]* id="data"[^>]*>(.*?)</script>', path.read_text(encoding="utf-8"), re.DOTALL)
    return json.loads(script[1])


def assert_keeps(current, released):
    """`current` has all that `released` has, and may have more keys. A type in `released` stands for any such value."""
    found = list(_differences(current, released, ""))
    assert not found, "\n".join(found[:10])


def assert_keeps_order(current, released):
    assert [name for name in current if name in released] == list(released)


def _differences(current, released, where):
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key not in current:
                yield f"{where}.{key} is gone"
            elif key in GROWING_LISTS:
                yield from _missing_entries(current[key], value, f"{where}.{key}")
            else:
                yield from _differences(current[key], value, f"{where}.{key}")
    elif isinstance(released, list) and isinstance(current, list) and len(current) == len(released):
        for index, (ours, theirs) in enumerate(zip(current, released, strict=True)):
            yield from _differences(ours, theirs, f"{where}[{index}]")
    elif not _is_same(current, released):
        yield f"{where} is {current!r:.200}, and was {released!r:.200}"


def _missing_entries(current, released, where):
    for index, entry in enumerate(released):
        candidates = (list(_differences(each, entry, f"{where}[{index}]")) for each in current)
        yield from min(candidates, key=len, default=[f"{where}[{index}] is gone"])


def _is_same(current, released):
    if isinstance(released, type):
        return isinstance(current, released)
    if isinstance(released, float):
        return current == pytest.approx(released, rel=1e-4, abs=1e-4)
    return current == released
