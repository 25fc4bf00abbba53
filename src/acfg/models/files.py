"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

CONFIG = ["config.json"]
TOKENIZER = [
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.jinja",
]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """A folder that holds the model's files matching `patterns`."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to models on the Hub, and {name} is a folder")
        return path
    if path.is_file():
        raise ValueError(f"{name} is a file: name the checkpoint's folder")
    if not name or name.startswith((".", "~")) or path.is_absolute() or name.count("/") > 1:
        raise ValueError(f"model {name!r} not found: there is no such folder")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class PatientBar(tqdm):
        """Stays hidden when the files are already here."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=PatientBar))
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the system's
        reason = " ".join(str(error).split())[:300]
        raise ValueError(f"model {name!r} is not a folder, and could not be had from the Hub: {reason}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise ValueError(f"{path} is missing") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content
