"""The `acfg` command. Nothing here imports torch until a command runs."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

import acfg
from acfg.cli import chat, check, evaluate, generate, score, serve, speed
from acfg.cli import options as o
from acfg.cli.terminal import print_user_traceback, visible
from acfg.settings import DECLARED
from acfg.util.ranks import is_launched
from acfg.util.reading import read_package_file

HELP: dict[Any, Any] = read_package_file("cli/help.yaml")
GROUPS = HELP["groups"] | {"Guidance": o.ONE_GUIDANCE, "Sampler": o.ONE_SAMPLER | o.AUTHORS, "Sampling": ["seed"]}
for name, declared in DECLARED.items():
    GROUPS.setdefault(declared.group, []).append(name)
GROUPS |= {"Loading": o.MODEL, "Batches": o.BATCH}
METAVARS = {flag: metavar for metavar, flags in HELP["placeholders"].items() for flag in flags}


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: dict[Any, Any] = {parameter.name: parameter for parameter in self.get_params(ctx)}
        if arguments := [each for each in parameters.values() if each.param_type_name == "argument"]:
            with formatter.section("Arguments"):
                formatter.write_dl([(each.name.upper(), each.get_help_record(ctx)[1]) for each in arguments])
        options = {name: each for name, each in parameters.items() if each not in arguments}
        for name, option in options.items():
            option.metavar = option.metavar or METAVARS.get(name, "NAME")
        groups = {"Options": list(options)}
        if main := HELP[self.name].get("main"):
            groups = {"Main options": main, **GROUPS, "Other": list(options)}
        for title, names in groups.items():
            records = [options.pop(name).get_help_record(ctx) for name in names if name in options]
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in HELP[self.name]["examples"].splitlines():
                formatter.write(f"  {line}\n")  # not wrapped, so that it can be copied


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
    epilog="`acfg COMMAND --help` lists a command's flags and shows examples.",
)
COMMANDS: list[Callable[..., None]] = [generate.generate, chat.chat, score.score, evaluate.evaluate, evaluate.report]
COMMANDS += [evaluate.grade, evaluate.config, check.check, speed.speed, serve.serve]
for command in COMMANDS:
    app.command("eval" if command is evaluate.evaluate else command.__name__, cls=GroupedCommand)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"acfg {acfg.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Guided generation and evaluation with masked diffusion language models."""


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
