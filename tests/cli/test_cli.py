import io
import json
import os
import pty
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict

import pytest
import torch
import typer

import acfg
from acfg.cli import HELP, app, parser
from tests.support import reciting, results_of, write_rows


def in_a_terminal(monkeypatch, *arguments):
    """All that the command writes to a real pseudo-terminal."""
    ours, theirs = pty.openpty()

    def read():
        screen = b""
        with suppress(OSError):  # how Linux reports that the other end closed
            while chunk := os.read(ours, 4096):
                screen += chunk
        os.close(ours)
        return screen.decode()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with ThreadPoolExecutor(1) as reader, open(theirs, "w") as terminal:
        screen = reader.submit(read)
        with redirect_stdout(terminal), redirect_stderr(terminal):
            app(list(map(str, arguments)), standalone_mode=False)
    return screen.result()


@pytest.mark.parametrize("name", parser.commands)
def test_help_groups_every_flag_and_ends_with_examples_that_parse(cli, name):
    status, output, _ = cli(name, "--help")
    command = typer.main.get_command(app).commands[name]
    assert (
        status == 0
        and "list[" not in output
        and output.rstrip().endswith(HELP[name]["examples"].strip().rpartition("\n")[2])
    )
    assert all(
        re.search(rf"(?m)^  (-n, )?{each.opts[0]}\b", output) for each in command.params if each.opts[0][0] == "-"
    )
    assert "main" not in HELP[name] or re.search(r"Other:\n  --help .*\n\nExamples:", output)
    for line in HELP[name]["examples"].splitlines():
        command.make_context(name, shlex.split(line.partition(" >")[0])[2:])


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "acfg", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--rho" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


def test_the_public_names_all_resolve():
    assert all(callable(getattr(acfg, name)) for name in acfg.__all__)


def test_the_default_model_writes_text_and_says_what_it_is(cli, modernbert, monkeypatch):
    monkeypatch.setattr(acfg, "load", lambda name, **_: {modernbert.name: modernbert}[name])
    status, output, errors = cli("generate", "The history of the city begins", "--length", 8, "--device", "cpu")
    assert status == 0 and output.startswith(" with ")
    assert errors.count("stand-in") == 1 and "LLaDA" in errors and "no chat template" in errors


def test_flags_reach_the_sampler(cli, tiny, tiny_folder):
    flags = "--guidance random --scale 2 --rho 0.3 --length 9 --steps 5 --block 4 --temperature 0.7 --top-k 5 --seed 3"
    status, output, _ = cli("generate", "Hi", "--model", tiny_folder, "--device", "cpu", "--json", *flags.split())
    settings = {"length": 9, "steps": 5, "block": 4, "temperature": 0.7, "top_k": 5, "seed": 3}
    (expected,) = acfg.generate(tiny, "Hi", acfg.RandomRemask(2, 0.3), **settings)
    assert status == 0 and json.loads(output) | dict.fromkeys(["trace", "logprobs", "steps"]) == {
        "prompt": "Hi"
    } | asdict(expected)


def test_the_command_says_whether_it_applied_the_template(cli, tiny_chat):
    arguments = "generate", "Hi", "--model", tiny_chat.name, "--length", 2
    assert "chat template applied" in cli(*arguments)[2]
    assert "no chat template" in cli(*arguments, "--no-chat")[2]


def test_a_file_of_prompts_keeps_its_order_and_fields(cli, tiny, tiny_folder, tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text('id,prompt,text\n7,"a longer, first prompt",x\n8,b,y\n')
    _, output, _ = cli("generate", "--input", path, "--model", tiny_folder, "--device", "cpu", "--length", 5, "--json")
    records = [json.loads(line) for line in output.splitlines()]
    assert [(record["id"], record["input_text"]) for record in records] == [("7", "x"), ("8", "y")]
    expected = acfg.generate(tiny, ["a longer, first prompt", "b"], length=5)
    assert [record["ids"] for record in records] == [result.ids for result in expected]


def test_control_characters_in_an_answer_are_escaped(cli, tiny, monkeypatch):
    text = "\x1b[2J[red]\x9b\n"
    answer = tiny.tokenizer.encode(text)
    monkeypatch.setattr(acfg, "load", lambda *args, **options: reciting(tiny, answer))
    assert cli("generate", "Hi", "--length", len(answer))[1] == "\\x1b[2J[red]\\x9b\n\n"
    output = cli("generate", "Hi", "--length", len(answer), "--json")[1]
    assert output.rstrip().isprintable() and json.loads(output)["text"] == text


def test_a_terminal_shows_the_denoising_and_a_progress_bar(tiny_folder, tmp_path, monkeypatch):
    screen = in_a_terminal(monkeypatch, "generate", "Hi", "--model", tiny_folder, "--length", 6, "--no-stop-at-eos")
    assert screen.count("░") >= 5 + 4 + 3 + 2 + 1 and "░" not in screen.rpartition("Hi")[2]
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    assert "2/2" in in_a_terminal(
        monkeypatch, "generate", "--input", tmp_path / "prompts.txt", "--model", tiny_folder, "--length", 2
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Hi", "--rho", "2"], "rho must be a number from 0 to 1"),
        (["Hi", "--guidance", "static", "--rho", "0.5"], "rho does not apply"),
        (["Hi", "--guidance", "adaptve"], "did you mean 'adaptive'"),
        (["Hi", "--lenght", "3"], "--lenght"),
        (["Hi", "--length", "many"], "--length"),
        (["Hi", "--device", "cuda:99"], "not available"),
        (["Hi", "--dtype", "int4"], "dtype"),
        (["Hi", "--model", "./nowhere"], "no such folder"),
        (["x" * 5000], "too long"),
        (["--input", "nowhere.txt"], "nowhere.txt cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_exits_2_with_its_cause(cli, tiny_folder, arguments, cause):
    status, output, errors = cli("generate", "--model", tiny_folder, *arguments)
    assert (status, output) == (2, "") and cause in errors


@pytest.mark.parametrize(
    ("name", "flag", "config", "values"),
    [
        ("plausibility", "none,0.05", "[null, 0.05]", [None, 0.05]),
        ("final_scale", "2, None", "[2, ~]", [2, None]),
        ("interval", "0,0.5,none,0.5,1", "[[0, 0.5], null, [0.5, 1]]", [[0, 0.5], None, [0.5, 1]]),
    ],
)
def test_none_in_a_list_turns_a_guidance_option_off(cli, tiny_folder, tmp_path, name, flag, config, values):
    def values_run(out, *arguments):
        status, _, errors = cli("eval", *arguments, "--out", tmp_path / out)
        assert status == 0, errors
        return [guidance["options"].get(name) for guidance in results_of(tmp_path / out)["settings"]["guidances"]]

    write_rows(tmp_path / "q.jsonl", [{"prompt": "Hi", "answer": "a"}])
    common = ["--model", tiny_folder, "--tasks", tmp_path / "q.jsonl", "--length", 1]
    assert values_run("flag", *common, f"--{name.replace('_', '-')}", flag) == values
    (tmp_path / "c.yaml").write_text(f"guidance:\n  static:\n    {name}: {config}\n")
    assert values_run("config", *common, "--config", tmp_path / "c.yaml") == values
    (tmp_path / "again.yaml").write_text(cli("config", tmp_path / "flag")[1])
    assert values_run("again", "--config", tmp_path / "again.yaml") == values


@pytest.mark.parametrize(
    ("flag", "cause"), [("--scale=none,1", "must be numbers"), ("--interval=0,none", "must be two numbers")]
)
def test_none_is_refused_where_a_number_is_needed(cli, flag, cause):
    status, _, errors = cli("eval", "--tasks", "piqa", "--dry-run", flag)
    assert status == 2 and cause in errors


def test_a_missing_hub_model(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, _, errors = cli("generate", "Hi", "--model", "nobody/nothing")
    assert status == 2 and "'nobody/nothing' is not a folder, and could not be fetched from the Hub" in errors


def test_running_out_of_memory_gets_advice(cli, monkeypatch):
    def load(*args, **options):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")

    monkeypatch.setattr(acfg, "load", load)
    status, _, errors = cli("generate", "Hi")
    assert status == 2 and "--quantize nf4" in errors


def test_piped_output_is_utf8_whatever_the_code_page(cli, tiny_folder):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as pipe:
        assert cli("generate", "你好", "--model", tiny_folder, "--length", 2, "--json")[0] == 0
    assert json.loads(pipe.buffer.getvalue())["prompt"] == "你好"


def test_a_trace_replaces_only_a_trace(cli, tiny, tiny_folder, tmp_path):
    (notes := tmp_path / "notes.md").write_text("Mine")
    arguments = "generate", "Hi", "--model", tiny_folder, "--length", 1, "--trace"
    status, _, errors = cli(*arguments, notes)
    with pytest.raises(ValueError, match="not a trace page"):
        acfg.generate(tiny, "Hi", length=1, trace=True)[0].trace.save(notes)
    assert status == 2 and "not a trace page" in errors and notes.read_text() == "Mine"
    assert [cli(*arguments, tmp_path / "trace.html")[0] for _ in range(2)] == [0, 0]


def test_score_names_the_guidance_and_shows_the_unguided_value(cli, tiny, tiny_folder):
    guided, plain = (acfg.loglikelihood(tiny, [("Hi", "a")], each)[0].value for each in (acfg.Adaptive(), None))
    _, output, errors = cli("score", "Hi", "a", "--model", tiny_folder)
    assert f"{guided:.3f}" in output and f"{plain:.3f}" in output and "under Adaptive(" in output
    assert "on cpu" in errors and f"{guided:.3f}" != f"{plain:.3f}"
    record = json.loads(cli("score", "Hi", "a", "--model", tiny_folder, "--json")[1])
    assert (record["guidance"], record["value"], record["unguided_value"]) == ("adaptive", guided, plain)


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("build", ["13.0", None])
def test_a_gpu_that_torch_cannot_use_stops_the_command(cli, tiny_folder, tmp_path, monkeypatch, device, build):
    monkeypatch.setattr("torch.version.cuda", build)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: int(bool(build)))
    monkeypatch.setattr("acfg.models.hardware.GPU_FILES", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    status, _, errors = cli("check", "--model", tiny_folder, "--device", device)
    assert status == 2 and "has a GPU" in errors and "nvidia-smi" in errors
    assert cli("generate", "Hi", "--model", tiny_folder, "--length", 1, "--device", "cpu")[0] == 0


def test_slurms_variables_without_torchrun_mean_one_process(cli, tiny_folder, tmp_path, monkeypatch):
    variables = {"WORLD_SIZE": "8", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (variables | {"ACFG_RANK_TIMEOUT": "1"}).items():
        monkeypatch.setenv(name, value)
    flags = ["--tasks", "sudoku_generated:12", "--limit", 1, "--length", 1, "--out", tmp_path / "run"]
    assert cli("eval", "--model", tiny_folder, *flags)[0] == 0
