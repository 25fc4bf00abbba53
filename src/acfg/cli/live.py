"""Shows an answer while it is denoised."""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import groupby

from rich.live import Live
from rich.text import Text

import acfg
from acfg.cli.terminal import console, visible

MASK = "░"


class LiveAnswer:
    def __init__(self, model: "acfg.Model", prefix: str = "") -> None:
        self.model, self.prefix = model, prefix
        self.text = ""  # the part of the answer that will not change any more

    def watch(self, steps: Iterable["acfg.Step"]) -> "acfg.Generation | None":
        """Redraw the answer after the dimmed prefix at every step. The final text stays, even after Ctrl-C."""
        screen, result = console(), None
        display = Live(console=screen, transient=True, auto_refresh=False) if screen.is_terminal else nullcontext()
        try:
            with display as live:
                for step in steps:
                    self.text, result = step.text, step.result
                    if live:
                        live.update(_draw(self.model, step, self.prefix), refresh=True)
        finally:
            screen.print(Text.assemble((visible(self.prefix), "dim"), visible(self.text)), soft_wrap=True)
        return result


def _draw(model: "acfg.Model", step: "acfg.Step", prefix: str) -> Text:
    just_unmasked = set(step.revealed)

    def style_of(i: int) -> str:
        return "dim" if step.ids[i] == model.mask_id else "bold green" if i in just_unmasked else ""

    drawing = Text.assemble((visible(prefix), "dim"))
    for style, indices in groupby(range(len(step.ids)), style_of):
        ids = [step.ids[i] for i in indices]
        drawing.append(f" {MASK}" * len(ids) if style == "dim" else visible(model.tokenizer.decode(ids)), style)
    return drawing
