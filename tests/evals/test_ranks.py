"""Several processes on one run, over loopback; what a run will cost; and a folder that cannot be written."""

import re
import socket
from contextlib import ExitStack

import pytest

from acfg.evals.store import RunFolder
from acfg.util.ranks import Ranks
from tests.evals.processes import limit_files, outcome_of, started
from tests.support import counting, items_of, running, wait_for, write_rows

TORCHRUN = "torch.distributed.run"


@pytest.fixture
def command(tiny_folder, tmp_path):
    rows = [
        {"question": f"Is {i} " + "very " * i + "odd?", "choices": ["it is", "no"], "answer": i % 2} for i in range(7)
    ]
    write_rows(tmp_path / "quiz.jsonl", rows)
    tasks = ["--tasks", f"{tmp_path / 'quiz.jsonl'},countdown_generated:3", "--limit", 7, "--shots", 0, "--samples", 4]
    sampler = ["--guidance", "none,adaptive,random", "--length", 6, "--temperature", 1]
    return ["eval", "--model", tiny_folder, "--device", "cpu", *tasks, *sampler]


def with_task(command, task):
    at = command.index("--tasks") + 1
    return [*command[:at], task, *command[at + 1 :]]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(stack, arguments, folder):
    """Two ranks on two nodes, as each node's torchrun would start them. Returns each one's process and log."""
    shared = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": loopback()}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    logs = {rank: folder / f"rank{rank}" for rank in "01"}
    return [(stack.enter_context(started(arguments, log, shared | {"RANK": rank})), log) for rank, log in logs.items()]


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def on_two_nodes(arguments, folder):
    with ExitStack() as stack:
        statuses, outputs, errors = zip(*(outcome_of(*each) for each in launch(stack, arguments, folder)), strict=True)
    assert statuses == (0, 0), errors
    return "".join(outputs)


def under_torchrun(arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2]
    with running(TORCHRUN, *address, "-m", "acfg", *arguments, env={"GLOO_SOCKET_IFNAME": loopback()}) as process:
        output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output


def assert_same_items(ours, theirs, interrupted=False):
    untimed = {"seconds": 0}
    if interrupted:  # an interruption may separate an item's guidances
        untimed["together"] = False
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs, strict=True):
        assert a | {"outputs": None} == b | {"outputs": None}
        for x, y in zip(a["outputs"], b["outputs"], strict=True):
            assert x | untimed == pytest.approx(y | untimed, abs=1e-4)


def records(folder):
    """How many whole answers each process has written."""
    return [max(path.read_text().count("\n") - 1, 0) for path in folder.glob("answers/*")]


@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_give_the_results_of_one_process(cli, command, tmp_path, nodes):
    if nodes == 2:  # the ranks must then agree on the winners between two rounds of answers
        command = [*command, "--scale", "1,8", "--tune-first"]
    assert cli(*command, "--out", tmp_path / "one")[0] == 0
    arguments = [*command, "-n", 1, "--out", tmp_path / "two"]  # torchrun must pass -n on
    output = under_torchrun(arguments) if nodes == 1 else on_two_nodes(arguments, tmp_path)
    assert output.count("scores with 95% intervals") == 1
    assert_same_items(items_of(tmp_path / "two"), items_of(tmp_path / "one"))
    counts, rounds = records(tmp_path / "two"), records(tmp_path / "one")
    assert sum(counts) == sum(rounds) and len(counts) == 2 * len(rounds)
    assert min(counts) > (15 if nodes == 1 else min(rounds) / 4)


def test_a_killed_rank_ends_the_job_and_another_count_resumes_it(cli, command, tmp_path):
    command = [*with_task(command, "countdown_generated:3"), "--limit", 30, "--length", 12, "--batch-size", 3]
    run = tmp_path / "run"
    with ExitStack() as stack:  # on two nodes, since torchrun itself would end a dead rank's neighbours
        first, (victim, _) = launch(stack, [*command, "--out", run], tmp_path)
        wait_for(lambda: len(records(run)) == 2 and min(records(run)) >= 3)
        victim.kill()
        status, _, errors = outcome_of(*first)
        assert "lost another rank" in errors and status
    assert 6 <= sum(records(run)) < 90
    assert cli(*command, "--out", run)[0] == cli(*command, "--out", tmp_path / "whole")[0] == 0
    assert_same_items(items_of(run), items_of(tmp_path / "whole"), interrupted=True)
    assert sum(records(run)) == len(RunFolder(run).answers()) == 90


def test_ranks_resume_a_files_prompts_in_order(cli, small, tmp_path):
    folder = small("sdar").folder  # its prompts share their first blocks, in groups that differ by rank
    write_rows(tmp_path / "prompts.jsonl", [{"id": i, "prompt": "word " * (i * 7 % 5 + 1)} for i in range(7)])
    flags = ["--model", folder, "--device", "cpu", "--length", 5, "--temperature", 1, "-n", 2, "--json"]
    arguments = ["generate", "--input", tmp_path / "prompts.jsonl", *flags]
    whole, resumed = tmp_path / "whole.jsonl", tmp_path / "resumed.jsonl"
    assert cli(*arguments, "--out", whole)[0] == 0 and whole.read_text().count("\n") == 14
    resumed.write_text("".join(whole.read_text().splitlines(keepends=True)[:4])[:-9])
    assert on_two_nodes([*arguments, "--out", resumed], tmp_path) == ""
    assert resumed.read_text() == whole.read_text()


def test_work_is_shared_by_cost():
    costs, shares = [100, *[10] * 10, *[1] * 100], []
    for rank in range(3):
        team = Ranks()
        team.rank, team.size = rank, 3
        shares.append(team.share(costs))
    assert sorted(i for share in shares for i in share) == list(range(len(costs)))
    assert [sum(costs[i] for i in share) for share in shares] == [100, 100, 100]


@pytest.mark.parametrize("flags", [["--scale", "1,2", "--rho", "0.3,0.7"], ["--interval", "0.3,0.8"]])
def test_a_dry_run_counts_what_the_run_takes_without_the_weights(
    cli, command, tiny, copy, tmp_path, monkeypatch, flags
):
    (copy / "model.safetensors").unlink()
    output = cli(*command, *flags, "--dry-run", "--model", copy)[1]
    monkeypatch.setattr("acfg.load", lambda *args, **options: tiny)
    passes = counting(tiny, monkeypatch)
    cli(*with_task(command, tmp_path / "quiz.jsonl"), *flags, "--out", tmp_path / "run")
    assert re.search(rf"quiz +7 +{len(passes):,} +{sum(passes):,}", output)
    cli(*with_task(command, "countdown_generated:3"), *flags, "--out", tmp_path / "run")
    assert all(item["outputs"][0]["finish_reason"] == "length" for item in items_of(tmp_path / "run")[:3])
    bound = int(re.search(r"countdown_generated +7 +up to ([\d,]+)", output)[1].replace(",", ""))
    assert 0.9 * bound <= sum(item["passes"] for item in items_of(tmp_path / "run")) <= bound


def test_a_full_disk_leaves_what_was_stored(cli, command, tmp_path):
    run = tmp_path / "run"
    assert cli(*command, "--out", tmp_path / "whole")[0] == 0
    with started([*command, "--out", run], tmp_path / "log", prepare=limit_files) as process:
        status, _, errors = outcome_of(process, tmp_path / "log")
    assert status == 2 and "Traceback" not in errors and re.search(f"{run}/answers/.* cannot be written", errors)
    assert 0 < len(RunFolder(run).answers()) < 63
    assert cli(*command, "--out", run)[0] == 0 and sum(records(run)) == 63
    assert_same_items(items_of(run), items_of(tmp_path / "whole"), interrupted=True)


def test_an_unwritable_folder_is_refused_before_the_model_loads(cli, command, tmp_path):
    status, _, errors = cli(*command, "--out", tmp_path / "quiz.jsonl/run", "--model", "./not-loaded")
    assert status == 2 and "quiz.jsonl/run cannot be written: Not a directory" in errors
