"""The `acfg` command. Nothing here imports torch until a command runs."""

import io
import os
import sys
from typing import Annotated

import typer

import acfg
from acfg.cli import evaluate, generate, score
from acfg.cli.terminal import note

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate.generate)
app.command()(score.score)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.grade)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"acfg {acfg.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Guided generation and evaluation with masked diffusion language models."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page would lose the answer after all the work
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        app(prog_name="acfg")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        sys.exit(1)
    except (ValueError, OSError) as error:
        note(f"acfg: {error}")
        sys.exit(2)
    except RuntimeError as error:
        if "out of memory" not in str(error):  # how CUDA's and MPS's errors both put it
            raise
        note("acfg: the device is out of memory. An 8B model's weights take 16 GB; beyond that, lower --batch-tokens")
        sys.exit(2)
