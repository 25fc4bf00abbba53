"""The commands, their flags and their --json keys."""

import io

import pytest
import typer.main

import acfg
import acfg.cli

from . import calls, surface
from .support import RELEASED, assert_keeps, command, json_lines

MODEL = ["--model", RELEASED / "model", "--device", "cpu"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": calls.PROMPT}]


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


@pytest.mark.parametrize("name", surface.FLAGS)
def test_flags_and_defaults(name):
    assert_keeps_flags(name, surface.FLAGS[name])


def assert_keeps_flags(name, flags):
    options = {spelling: each for each in parser_of(name).params for spelling in each.opts + each.secondary_opts}
    for spellings, (_, default) in flags.items():
        first, *others = spellings.split()
        assert first in options
        assert all(options.get(other) is options[first] for other in others), spellings
        assert is_same_default(options[first].default, default), spellings


@pytest.mark.parametrize("name", surface.FLAGS)
def test_released_values_are_accepted(fixtures, name):
    assert_accepts_values(name, surface.FLAGS[name])


def assert_accepts_values(name, flags):
    parser = parser_of(name)
    required = surface.ARGUMENTS.get(name, []) + (["--tasks", "paper"] if name == "eval" else [])
    for spellings, (value, _) in flags.items():
        for spelling in spellings.split():
            parser.make_context(name, [*required, spelling, *([] if value is None else [value])])


def test_version():
    assert command("--version") == f"acfg {acfg.__version__}\n"


@pytest.mark.parametrize("case", calls.SETTINGS)
def test_generate_with_a_setting(recorded, case):
    flags = as_flags(calls.COMMON_SETTINGS | calls.SETTINGS[case])
    lines = json_lines(command("generate", calls.PROMPT, *MODEL, "--no-chat", "--json", *flags))
    assert_keeps(lines, [{"prompt": calls.PROMPT} | result for result in recorded[case]])


def test_generate_returns_the_fields_of_a_file(recorded, tmp_path):
    (tmp_path / "prompts.csv").write_text(f"id,prompt,text\n7,{calls.PROMPT},mine\n")
    output = command("generate", "--input", tmp_path / "prompts.csv", *MODEL, "--no-chat", "--length", 5, "--json")
    fields = {"id": "7", "prompt": calls.PROMPT, "input_text": "mine"}
    assert_keeps(json_lines(output), [fields | recorded["length"][0]])


def test_generate_reads_standard_input_and_applies_the_template(model, monkeypatch, tmp_path):
    (expected,) = acfg.generate(model, MESSAGES[1:], length=8)
    (tmp_path / "input").write_text(f"{calls.PROMPT}\n")
    with (tmp_path / "input").open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert command("generate", *MODEL, "--length", 8) == f"{expected.text}\n"


def test_score(recorded):
    lines = json_lines(command("score", calls.PROMPT, *calls.CHOICES, *MODEL, "--json"))
    assert_keeps(lines, recorded["score"])
    assert [line["choice"] for line in lines] == calls.CHOICES


def test_chat(model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n/clear\n/guidance static 1.5\n{calls.PROMPT}\n/quit\nUnread\n"))
    (expected,) = acfg.generate(model, MESSAGES, acfg.Static(1.5), length=8)
    output = command("chat", *MODEL, "--system", "Be brief.", "--length", 8)
    assert output.splitlines()[-1] == expected.text
