"""The commands, their flags and their --json keys."""

import pytest

from ..support import assert_keeps, command, json_lines
from ..test_command import as_flags, assert_accepts_values, assert_keeps_flags
from . import calls, surface


def flags_of(name, settings):
    loading = calls.BLOCK_MODELS.get(name, {"name_or_folder": name})
    family = ["--family", loading["family"]] if "family" in loading else []
    return ["--model", loading["name_or_folder"], *family, "--device", "cpu", "--json", *as_flags(settings)]


@pytest.mark.parametrize("name", surface.FLAGS)
def test_flags_their_defaults_and_their_values(release, monkeypatch, name):
    monkeypatch.chdir(release)
    assert_keeps_flags(name, surface.FLAGS[name])
    assert_accepts_values(name, surface.FLAGS[name])


@pytest.mark.parametrize("case", calls.COMMANDED)
def test_generate_with_a_setting(release, monkeypatch, case):
    monkeypatch.chdir(release)
    (line,) = json_lines(command("generate", calls.PROMPT, "--no-chat", *flags_of(*calls.CASES[case])))
    assert_keeps(line, {key: value for key, value in calls.recorded("tokens")[case].items() if key != "revealed"})


@pytest.mark.parametrize("case", calls.LIKELIHOODS)
def test_score(release, monkeypatch, case):
    monkeypatch.chdir(release)
    lines = json_lines(command("score", calls.PROMPT, *calls.CHOICES, *flags_of(*calls.LIKELIHOODS[case])))
    assert_keeps(lines, calls.recorded("likelihoods")[case])


def test_speed(release, monkeypatch):
    monkeypatch.chdir(release)
    lines = calls.measured_speeds()
    assert {"exact", "careful", "fast", "fastest"} <= {line["speed"] for line in lines}
    assert all(line.keys() >= set(calls.recorded("speed")["keys"]) for line in lines)
