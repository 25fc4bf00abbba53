"""The `acfg` command. Nothing here imports torch until a command runs."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

import acfg
from acfg.cli import chat, check, evaluate, generate, score, serve, speed
from acfg.cli.help import GroupedCommand
from acfg.cli.terminal import print_user_traceback, visible
from acfg.util.ranks import is_launched

COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate.generate,
    "chat": chat.chat,
    "score": score.score,
    "eval": evaluate.evaluate,
    "report": evaluate.report,
    "grade": evaluate.grade,
    "config": evaluate.config,
    "check": check.check,
    "speed": speed.speed,
    "serve": serve.serve,
}
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
    epilog="`acfg COMMAND --help` lists a command's flags and shows examples.",
)
for name, command in COMMANDS.items():
    app.command(name, cls=GroupedCommand)(command)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Guided generation and evaluation with masked diffusion language models."""
    if version:
        print(f"acfg {acfg.__version__}")
        raise typer.Exit


parser = typer.main.get_command(app)  # built once: calling `app` would build it for each command


def main() -> None:
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")  # MMLU would show several for each of 57 subjects
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page may be unable to encode the answer
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        parser(prog_name="acfg")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # avoids a second error when Python exits
        sys.exit(1)
    except (ValueError, OSError) as error:
        print_user_traceback(error)
        _fail(str(error))
    except (RuntimeError, MemoryError) as error:
        from acfg.models.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail("the weights and one sequence do not fit in memory: try a shorter one, --quantize nf4 or a larger GPU")


def _fail(cause: str) -> NoReturn:
    rank = f" (rank {os.environ['RANK']})" if is_launched() else ""
    print(visible(f"acfg{rank}: {cause}"), file=sys.stderr, flush=True)
    if is_launched():  # a normal exit would wait for the thread that talks to the other ranks
        sys.stdout.flush()
        os._exit(2)
    sys.exit(2)
