"""Shows an answer while it is denoised."""

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

from rich.live import Live
from rich.text import Text

from acfg.cli.terminal import console, visible

if TYPE_CHECKING:
    from acfg.generation import Step
    from acfg.models import Model

MASK = "░"


def watch(model: "Model", steps: Iterable["Step"], lead: str) -> None:
    """Redraw the answer, after the dimmed `lead`, at every step, and leave the finished text on the screen."""
    screen, text = console(), ""
    with Live(console=screen, transient=True, auto_refresh=False) as live:
        for step in steps:
            live.update(_draw(model, step, lead), refresh=True)
            text = step.text
    screen.print(Text.assemble((visible(lead), "dim"), visible(text)), soft_wrap=True)


def _draw(model: "Model", step: "Step", lead: str) -> Text:
    fresh = set(step.revealed)

    def style(i: int) -> str:
        return "dim" if step.ids[i] == model.mask_id else "bold green" if i in fresh else ""

    drawing = Text.assemble((visible(lead), "dim"))
    for look, indices in groupby(range(len(step.ids)), style):
        ids = [step.ids[i] for i in indices]
        drawing.append(f" {MASK}" * len(ids) if look == "dim" else visible(model.tokenizer.decode(ids)), look)
    return drawing
