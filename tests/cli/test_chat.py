"""`acfg chat`, in a real pseudo-terminal."""

import fcntl
import io
import os
import pty
import select
import signal
import termios

import acfg
from acfg.cli.terminal import visible
from tests.support import running


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, b""

    def type(self, keys, until="you> "):
        os.write(self.descriptor, keys.encode())
        while until.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], 120)[0], self.unread
            self.unread += os.read(self.descriptor, 65536)
        seen, _, self.unread = self.unread.partition(until.encode())
        return seen.decode().replace("\r\n", "\n")


def come_to_the_foreground():
    """Take the terminal and enable Ctrl-C: a shell's background job ignores SIGINT, and so do its children."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_a_conversation(tiny_chat):
    def answer(turns, guidance):
        messages = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(turns)]
        return acfg.generate(tiny_chat, [messages], guidance, length=40)[0].text

    def shows(screen, text):
        return visible(text).expandtabs() in screen

    ours, theirs = pty.openpty()
    flags = ["--model", tiny_chat.name, "--device", "cpu", "--length", 40]
    options = dict.fromkeys(("stdin", "stdout", "stderr"), theirs) | {"env": {"TERM": "xterm", "COLUMNS": "200"}}
    control = {"start_new_session": True, "preexec_fn": come_to_the_foreground}
    with running("acfg", "chat", *flags, **options, **control) as process:
        terminal = Terminal(ours)
        assert "/help" in terminal.type("")
        screen, first = terminal.type("Hello\n"), answer(["Hello"], acfg.Adaptive())
        assert "░" in screen and shows(screen, first)

        assert "Static(scale=3.0)" in terminal.type("/guidance static 3\n")
        assert "did you mean 'adaptive'" in terminal.type("/guidance adaptve\n")
        _, *parts = terminal.type("/compare Why?\n").split("--- ")
        for part, guidance in zip(parts, (None, acfg.Static(3), acfg.Adaptive(3), acfg.RandomRemask(3)), strict=True):
            assert shows(part, answer(["Hello", first, "Why?"], guidance))

        terminal.type("/compare " + "long " * 500 + "\n", until="░")
        assert "(stopped)" in terminal.type("\x03")
        assert shows(terminal.type("Go on\n"), answer(["Hello", first, "Go on"], acfg.Static(3)))
        terminal.type("/clear\n")
        assert shows(terminal.type("Go on\n"), answer(["Go on"], acfg.Static(3)))
        terminal.type("\x04", until="\n")
        assert process.wait(60) == 0
    os.close(ours)
    os.close(theirs)


def test_the_authors_sampler_is_suggested_and_can_be_overridden(cli, tiny_chat, monkeypatch):
    def chat(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        status, answer, notes = cli("chat", "--model", tiny_chat.name, "--length", 40, "--steps", 4, *flags)
        assert status == 0, notes
        return answer, "--authors-sampler" in notes

    (default, is_suggested), (authors, is_suggested_again) = chat(), chat("--authors-sampler")
    assert is_suggested and not is_suggested_again
    assert authors == chat("--block", 32)[0] != default == chat("--authors-sampler", "--block", 40)[0]


def test_a_model_with_no_template_is_refused(cli, tiny_folder):
    status, _, errors = cli("chat", "--model", tiny_folder)
    assert status == 2 and "no chat template" in errors and "acfg generate" in errors
