"""`acfg speed`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from acfg.cli import options as o
from acfg.cli.guidance import ONE, Selection
from acfg.cli.prompts import Chat, Input, read_prompts
from acfg.cli.tables import print_table, print_text
from acfg.cli.terminal import print_json
from acfg.errors import PromptError
from acfg.report.tables import Table
from acfg.settings import ENCODER_LENGTH, SPEED_BLOCK, Settings
from acfg.util.checks import check_integer, check_number
from acfg.util.frames import checked_prompts
from acfg.util.progress import Progress

if TYPE_CHECKING:
    from acfg.sampling.frontier import Point

LENGTH = 64  # two blocks show what a cache gains, in a quarter of the usual length's time
SHAPE = {name: o.SAMPLER[name] for name in ("seed", "temperature", "top_k", "top_p", "order", "stop", "suffix")} | {
    "length": o.flag(int, f"Answer tokens.  [default: {LENGTH}; encoders {ENCODER_LENGTH}]"),
    "block": o.flag(int, f"Fill the answer in blocks of this size.  [default: {SPEED_BLOCK}, or as trained]"),
}


@o.sharing(o.MODEL | ONE | SHAPE | o.BATCH)
def speed(
    prompt: Annotated[str | None, Argument(help="A prompt like those you will run.  [default: standard input]")] = None,
    input: Input = None,
    limit: Annotated[int, Option(help="Use the file's first so many prompts.")] = 4,
    tolerance: Annotated[float, Option(help="The largest error to recommend, as a share of no guidance's.")] = 0.5,
    rounds: Annotated[int, Option(help="Time each speed so many times.")] = 3,
    chat: Chat = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Measure each --speed on your model and prompts, and recommend one."""
    check_integer("limit", limit)
    check_integer("rounds", rounds)
    check_number("tolerance", tolerance)
    options = {name: flags[name] for name in SHAPE if flags[name] not in (None, [])} | {"chat": chat}
    Settings.of(options)
    batch, rows = o.batch_options(flags), read_prompts(prompt, input)[:limit]
    prompts = checked_prompts(rows) if input else [rows[0].fields["prompt"]]

    from acfg.sampling.frontier import measure, recommend

    guidance, model = Selection(flags).one(), o.load_model(flags)
    options.setdefault("length", min(model.default_length, LENGTH))
    options.setdefault("block", model.block or SPEED_BLOCK)
    try:
        with Progress("measuring", logged=True, quiet_seconds=10) as progress:
            points = measure(model, prompts, guidance, options, batch, rounds, progress.show)
    except PromptError as error:
        raise ValueError(f"{rows[error.index].where}: {error.cause}") from None
    best = recommend(points, tolerance)
    if json:
        for point in points:
            measured = {"speed": point.speed, "tokens_a_second": point.tokens_a_second} | asdict(point.fidelity)
            print_json(measured | {"recommended": point is best})
        return
    print_table(_table(points))
    print_text(f"Take --speed {best.speed}: it is the fastest whose error is at most {tolerance} of no guidance's.")
    if best.speed == "fastest":
        print_text(
            "It reveals several tokens a step, which the error leaves out. "
            f"To see what that costs on a task, run: acfg eval --speed exact,{best.speed} --block {options['block']}"
        )


def _table(points: list["Point"]) -> Table:
    header = ["--speed", "tokens a second", "against exact", "error", "same top token", "same written", "tokens a step"]
    notes = [
        "Error: the KL from the exact prediction, as a share of no guidance's, ± its standard error over the prompts.",
        "Same written: of the tokens that it chose, those that the exact answer has too.",
    ]
    table = Table("Speed and fidelity", header, [], notes=notes)
    for point in points:
        found, gain = point.fidelity, point.tokens_a_second / points[0].tokens_a_second
        error = f"{found.share:.2f}" + (f" ± {found.share_stderr:.2f}" if found.share_stderr else "")
        same = [f"{found.same_top:.0%}", f"{found.same_written:.0%}", f"{found.tokens_a_step:.1f}"]
        table.rows.append([point.speed, f"{point.tokens_a_second:.1f}", f"{gain:.1f}x", error, *same])
    return table
