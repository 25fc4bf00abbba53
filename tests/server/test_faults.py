"""A user's code that raises, exits or hangs."""

import signal
from queue import SimpleQueue

import pytest

import acfg
from acfg.sampling.prompts import make_layout
from acfg.sampling.sequence import Denoising
from acfg.server.engine import Engine, Job
from acfg.settings import Settings
from tests.server.test_server import KEY, ServerProcess
from tests.support import running, wait_for

OWN = """
import sys, time
import acfg
from acfg.server import engine

engine.STUCK_CALL_SECONDS = engine.STOP_SECONDS = 0.2

class Exits(acfg.Guidance):
    def hide(self, view):
        sys.exit()

class Starts(Exits):
    def __init__(self, seconds=0):
        sys.exit() if seconds < 0 else time.sleep(seconds)

class Hangs(acfg.Guidance):
    def hide(self, view):
        time.sleep(1000)
"""
PROMPT = "A prompt that is long enough"


class FailsInHide(acfg.Guidance):
    measure = "max"

    def __init__(self, at):
        self.at = at

    def hide(self, view):
        return view.visible[: 1 // (view.progress < self.at)]


class FailsInMix(acfg.Static):
    def mix(self, cond, weak, scale):
        raise KeyError("wrong")


@pytest.mark.parametrize("faulty", [FailsInHide(0.375), FailsInHide(0.5), FailsInMix(interval=(0.5, 1))], ids=str)
@pytest.mark.parametrize(
    "options", [{"weak_every": 2}, {"weak_lag": True}, {"cache": "near", "lookback": 2, "block": 4}], ids=str
)
def test_an_error_in_one_sequence_does_not_change_the_others(tiny, faulty, options):
    options, guidance = options | {"length": 8, "stop_at_eos": False}, acfg.Adaptive(3, interval=(0.375, 1))
    prompts, settings, arrived = [f"{PROMPT} {i}" for i in range(6)], Settings(**options), SimpleQueue()
    good = [Denoising(tiny, make_layout(tiny, prompt, settings), guidance, settings) for prompt in prompts]
    bad = Denoising(tiny, make_layout(tiny, "Other", settings), faulty, Settings(length=8, stop_at_eos=False))
    engine = Engine(tiny, 8)
    for sequences in ([bad], good):
        engine.submit(Job(len(sequences), arrived.put, sequences))
    with engine:
        updates = [arrived.get(timeout=60) for _ in range(7)]
    assert sum(isinstance(update, Exception) for update in updates) == 1
    assert [sequence.result for sequence in good] == acfg.generate(tiny, prompts, guidance, **options)


@pytest.mark.parametrize("hang", [{"guidance": "Hangs"}, {"guidance": "Starts", "options": {"seconds": 1000}}], ids=str)
def test_a_server_survives_sys_exit_reports_a_hang_and_still_stops(tiny_folder, tmp_path, hang):
    (own := tmp_path / "own.py").write_text(OWN)
    flags = ["--port", 0, "--name", "tiny", "--device", "cpu", "--length", 12, "--drain-seconds", 1, "--seed", 7]
    flags += ["--guidance", f"none,{own}:Exits,{own}:Hangs,{own}:Starts"]
    with running("acfg", "serve", "--model", tiny_folder, *flags, env={"ACFG_API_KEY": KEY}) as process:
        server = ServerProcess(process)
        for path, body in {"/v1/completions": {"prompt": "a"}, "/v1/score": {"context": "a", "choices": ["b"]}}.items():
            for exiting in ({"guidance": "Exits"}, {"guidance": "Starts", "options": {"seconds": -1}}):
                status, reply = server.ask(path, body | exiting)
                assert status == 500 and "SystemExit" in reply["error"]["message"]

        def texts(**seed):
            body = {"prompt": PROMPT, "temperature": 5, "stop_at_eos": False} | seed
            return {server.ask("/v1/completions", body)[1]["choices"][0]["text"] for _ in range(3)}

        assert (len(texts()), len(texts(seed=-2)), len(texts(seed=-1))) == (1, 1, 3)

        assert server.health()["status"] == "ok"
        hanging = server.send("/v1/completions", {"prompt": PROMPT} | hang)
        wait_for(lambda: server.health()["status"] == "stuck")
        assert server.ask("/health")[0] == server.ask("/v1/completions", {"prompt": PROMPT})[0] == 503
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0 and hanging.getresponse().status == 503
