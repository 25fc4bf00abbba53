import json
import random
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acfg.evals.spec import Spec
from acfg.evals.tasks import countdown, planning, sudoku
from acfg.evals.tasks.planning import PUZZLES, Planning
from tests.support import asset, resolved

GRID = "1423\n2341\n3214\n4132"


@pytest.mark.parametrize(
    ("puzzle", "answer", "verdict"),
    [
        ("15,44,79,50", "44-15=29,79-29=50", True),
        ("15,44,79,50", " 44 - 15 = 29, 79 - 29 = 50 ", True),
        ("15,44,79,50", "15-44=-29,79+-29=50", True),
        ("2,2,4,8", "2+2=4,4+4=8", True),
        ("1,2,3,8", "1*2**3=8", None),
        ("1,7,2,3", "1*7//2=3", None),
        ("2,3,1,5", "99*1=99,2+3=5", False),
        ("2,3,1,5", "2+3=5", False),  # 1 is left over
        ("2,3,1,5", "2+2=4,4+1=5", False),  # 2 is used twice
        ("7,2,1,3", "7/2=3,3*1=3", False),
        ("7,0,1,0", "7/0=0,0*1=0", False),
        ("2,3,1,5", "2+3=5,5*1=5,", None),
        ("2,3,1,5", "\u0662+3=5,5*1=5", None),
        ("2,3,1,5", "__import__('os')", None),
        ("2,3,1,5", "9" * 5000 + "+1=5", None),
        ("2,3,1,5", "", None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_countdown_grader(puzzle, answer, verdict):
    assert countdown.grade(puzzle, answer) is verdict


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (GRID, True),
        (f" {GRID} \n", True),
        (GRID.translate(str.maketrans("12", "21")), False),  # valid, but not these givens
        ("1234\n2341\n3412\n4123", False),  # rows and columns hold, boxes do not
        (GRID + "\n1234", None),
        (GRID.replace("\n", ""), None),
    ],
)
def test_sudoku_grader(answer, verdict):
    assert sudoku.grade("1000\n0300\n0000\n0000", answer) is verdict


@given(st.text("0123456789+-*/=, \n²", max_size=40))
def test_graders_take_any_text(text):
    assert not countdown.grade("15,44,79,1000003", text)
    assert not sudoku.grade("1100\n0000\n0000\n0000", text)


def assert_only_the_gold_answer_passes(rules, puzzle, gold, rng):
    at = rng.choice([i for i, letter in enumerate(gold) if letter.isdigit()])
    assert rules.grade(puzzle, gold)
    assert not rules.grade(puzzle, gold[:at] + str(int(gold[at]) % 4 + 1) + gold[at + 1 :])


@pytest.mark.parametrize("kind", PUZZLES)
def test_every_gold_answer_passes_and_every_corrupted_one_fails(kind):
    puzzle, rng = PUZZLES[kind], random.Random(0)
    for level in puzzle.LEVELS:
        content = asset(f"data/planning/{puzzle.DREAM_FILE.format(level)}").read_bytes()
        assert sha256(content).hexdigest() == planning.CHECKSUMS[puzzle.DREAM_FILE.format(level)]
        rows = [json.loads(line) for line in content.splitlines()]
        assert len(rows) == 8 + puzzle.SIZE
        for row in rows:
            assert_only_the_gold_answer_passes(puzzle, row["input"], row["output"], rng)


@pytest.mark.parametrize("kind", PUZZLES)
def test_generated_puzzles_are_distinct_solvable_and_seeded(kind):
    rules, rng = PUZZLES[kind], random.Random(0)
    assert len(sudoku.solved_grids()) == 288
    for level in PUZZLES[kind].LEVELS:
        rows, again, other = (list(islice(rules.generate(level, random.Random(seed)), 20)) for seed in (0, 0, 1))
        assert rows == again != other and len(dict(rows)) == 20
        for puzzle, solution in rows:
            assert rules.level_of(puzzle) == level
            assert_only_the_gold_answer_passes(rules, puzzle, solution, rng)
            if kind == "sudoku":
                grids = ["\n".join(grid[i : i + 4] for i in range(0, 16, 4)) for grid in sudoku.solved_grids()]
                assert [grid for grid in grids if sudoku.grade(puzzle, grid)] == [solution]


def test_prompts_follow_dreams_protocol(made_up_benchmarks):
    def first_request(name, **options):
        return resolved(Spec([name], str(made_up_benchmarks), **options))[0].items[0].requests[0]

    def rows(file):
        return [json.loads(line) for line in (made_up_benchmarks / "planning" / file).read_text().splitlines()]

    request, data = first_request("countdown:3", shots=1, instructions={"countdown": "Go."}), rows("cd3_test.jsonl")
    assert (
        request.prompt
        == f"Go.\n\nInput: {data[0]['input']}\nOutput: {data[0]['output']}\n\nInput: {data[8]['input']}\nOutput:"
    )
    assert request.settings == {"length": 256, "stop": ["\n"]} and request.bos

    request, data = first_request("sudoku", preset="dream", sampler={"order": "margin"}), rows("sudoku_4x4_10.jsonl")
    assert request.prompt.count("Input:\n") == 9
    assert request.prompt.endswith(f"Output:\n{data[7]['output']}\n\nInput:\n{data[8]['input']}\nOutput:\n ")
    assert request.settings == {"length": 24, "stop": ["\n\n"], "schedule": "dream", "order": "margin", "top_k": 50}
    assert not request.bos


def test_a_limit_is_a_total_that_is_spread_over_all_levels():
    small, large = (Planning("countdown_generated", Spec(limit=limit)).items for limit in (4, 10))
    assert [item.level for item in small] == [3, 3, 4, 5]
    assert {item.id for item in small} < {item.id for item in large}


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.paths.append(self.path)
            self.send_response(200 if site.content else 404)
            self.end_headers()
            self.wfile.write(site.content)

    rows = islice(countdown.generate(3, random.Random(0)), 10)
    with HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.paths, site.content = [], "".join(json.dumps({"input": p, "output": s}) + "\n" for p, s in rows).encode()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(planning, "BASE_URL", f"http://127.0.0.1:{site.server_port}/data")
        monkeypatch.setitem(planning.CHECKSUMS, "cd3_test.jsonl", sha256(site.content).hexdigest())
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


def test_files_download_once_and_again_if_the_copy_is_damaged(server, tmp_path):
    for _ in range(2):
        assert len(Planning("countdown:3", Spec()).items) == 2
    assert server.paths == ["/data/cd3_test.jsonl"]
    (tmp_path / "acfg/cd3_test.jsonl").write_text("damaged")
    assert planning.fetch("cd3_test.jsonl").read_bytes() == server.content


@pytest.mark.parametrize(("content", "cause"), [(b"changed", "checksum"), (b"", "404.*planning_generated")])
def test_a_bad_download_is_refused_and_not_kept(server, tmp_path, content, cause):
    server.content = content
    with pytest.raises(ValueError, match=cause):
        planning.fetch("cd3_test.jsonl")
    assert not list(tmp_path.rglob("*.jsonl"))
