"""The commands, their flags and their --json keys."""

import io

import pytest
import typer.main

import acfg
import acfg.cli

from . import v0_1, v0_2, v0_3
from .support import assert_keeps, command, json_lines, recorded

FLAGS = recorded(v0_3, "flags")
MODEL = ["--model", v0_1.FOLDER / "model", "--device", "cpu"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": v0_1.PROMPT}]


def parser_of(name):
    """Asking the parser, unlike reading --help, holds however the help is laid out."""
    return typer.main.get_command(acfg.cli.app).commands[name]


def is_same_default(declared, released):
    """A flag may leave its default to the library, whose own is tested by calling, and may become a list."""
    if isinstance(declared, list | tuple):
        return len(declared) <= 1 and all(is_same_default(each, released) for each in declared)
    return declared is None or declared in (released, str(released))


def as_flags(settings):
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif name == "stop":
            yield from (f"--stop={text}" for text in value)
        elif name == "interval":
            yield f"--interval={value[0]},{value[1]}"
        else:
            yield f"--{flag}={value}"


@pytest.mark.parametrize("name", FLAGS)
def test_flags_and_defaults(name):
    options = {spelling: each for each in parser_of(name).params for spelling in each.opts + each.secondary_opts}
    for spellings, default in FLAGS[name].items():
        first, *others = spellings.split()
        assert first in options
        assert all(options.get(other) is options[first] for other in others), spellings
        assert is_same_default(options[first].default, default), spellings


def test_version():
    assert command("--version") == f"acfg {acfg.__version__}\n"


@pytest.mark.parametrize("case", v0_1.SETTINGS)
def test_generate_with_a_setting(first_results, case):
    flags = as_flags(v0_1.COMMON_SETTINGS | v0_1.SETTINGS[case])
    lines = json_lines(command("generate", v0_1.PROMPT, *MODEL, "--no-chat", "--json", *flags))
    assert_keeps(lines, [{"prompt": v0_1.PROMPT} | result for result in first_results[case]])


def test_generate_returns_the_fields_of_a_file(first_results, tmp_path):
    (tmp_path / "prompts.csv").write_text(f"id,prompt,text\n7,{v0_1.PROMPT},mine\n")
    output = command("generate", "--input", tmp_path / "prompts.csv", *MODEL, "--no-chat", "--length", 5, "--json")
    fields = {"id": "7", "prompt": v0_1.PROMPT, "input_text": "mine"}
    assert_keeps(json_lines(output), [fields | first_results["length"][0]])


def test_generate_reads_standard_input_and_applies_the_template(model, monkeypatch, tmp_path):
    (expected,) = acfg.generate(model, MESSAGES[1:], length=8)
    (tmp_path / "input").write_text(f"{v0_1.PROMPT}\n")
    with (tmp_path / "input").open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert command("generate", *MODEL, "--length", 8) == f"{expected.text}\n"


def test_score(first_results):
    lines = json_lines(command("score", v0_1.PROMPT, *v0_1.CHOICES, *MODEL, "--json"))
    assert_keeps(lines, first_results["score"])
    assert [line["choice"] for line in lines] == v0_1.CHOICES


def test_chat(model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n/clear\n/guidance static 1.5\n{v0_1.PROMPT}\n/quit\nUnread\n"))
    (expected,) = acfg.generate(model, MESSAGES, acfg.Static(1.5), length=8)
    output = command("chat", *MODEL, "--system", "Be brief.", "--length", 8)
    assert output.splitlines()[-1] == expected.text


def flags_of(name, settings):
    loading = v0_2.BLOCK_MODELS.get(name, {"name_or_folder": name})
    family = ["--family", loading["family"]] if "family" in loading else []
    return ["--model", loading["name_or_folder"], *family, "--device", "cpu", "--json", *as_flags(settings)]


@pytest.mark.parametrize("case", v0_2.COMMANDED)
def test_generate_on_each_family(enter, case):
    enter(v0_2)
    (line,) = json_lines(command("generate", v0_2.PROMPT, "--no-chat", *flags_of(*v0_2.CASES[case])))
    assert_keeps(line, {key: value for key, value in recorded(v0_2, "tokens")[case].items() if key != "revealed"})


@pytest.mark.parametrize("case", v0_2.LIKELIHOODS)
def test_score_on_each_family(enter, case):
    enter(v0_2)
    lines = json_lines(command("score", v0_2.PROMPT, *v0_2.CHOICES, *flags_of(*v0_2.LIKELIHOODS[case])))
    assert_keeps(lines, recorded(v0_2, "likelihoods")[case])


def test_speed(enter):
    enter(v0_2)
    lines = v0_2.measured_speeds()
    assert {"exact", "careful", "fast", "fastest"} <= {line["speed"] for line in lines}
    assert all(line.keys() >= set(recorded(v0_2, "speed")["keys"]) for line in lines)


@pytest.mark.parametrize("case", v0_3.GENERATED)
def test_generate_with_samplers_and_users_code(enter, case):
    enter(v0_3)
    assert_keeps(v0_3.generated(case), recorded(v0_3, "tokens")[case])
