"""Where a command's prompts come from: its argument, a file, or standard input."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from acfg.util.reading import read_rows, read_text
from acfg.util.rows import Row

Input = Annotated[Path | None, Option(help="Prompts: text (one a line), or JSONL, JSON, CSV or Parquet with `prompt`.")]
Chat = Annotated[
    bool | None, Option("--chat/--no-chat", help="Apply the chat template.  [default: if it is a chat model]")
]


def read_prompts(prompt: str | None, path: Path | None) -> list[Row]:
    if path is not None:
        if prompt is not None:
            raise ValueError("give a prompt or --input, not both")
        return read_rows(path, ["prompt"])
    if prompt is None:
        prompt = "" if sys.stdin.isatty() else read_text(Path("-")).removesuffix("\n")
        if not prompt:
            raise ValueError('give a prompt, such as "The history of the city begins", or --input FILE')
    return [Row("the prompt", {"prompt": prompt})]
