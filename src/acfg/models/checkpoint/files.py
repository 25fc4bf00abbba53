"""Finds a checkpoint's files, in a folder, in this package or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from acfg.util.checks import check_choice

BUILT_IN = Path(__file__).parent.parent / "builtin"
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
CODE = ["*.py"]
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]


def fetch(name: str, revision: str | None, patterns: list[str], noun: str = "model") -> Path:
    """Return a folder with the model's files that match `patterns`, and download them if needed."""
    path = Path(name).expanduser()
    if name.startswith("builtin:") and not path.is_dir():
        check_choice(noun, name, [f"builtin:{folder.name}" for folder in sorted(BUILT_IN.iterdir())])
        path = BUILT_IN / name.removeprefix("builtin:")
    if name and path.is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to models on the Hub, and {name} is a folder")
        return path
    if path.is_file():
        raise ValueError(f"{name} is a file: give the checkpoint's folder instead")
    if not name or name.startswith((".", "~")) or path.is_absolute() or name.count("/") > 1:
        raise ValueError(f"{noun} {name!r} not found: there is no such folder")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """A progress bar that appears after a delay, so it stays hidden if the files are already cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=DelayedBar))
    except Exception as error:  # this may be an error of the Hub, of its HTTP client or of the system
        reason = " ".join(str(error).split())[:300]
        raise ValueError(f"{noun} {name!r} is not a folder, and could not be fetched from the Hub: {reason}") from None


def open_weights(path: Path) -> Any:
    """Memory-map a safetensors file. The system can reclaim the memory of mapped tensors at any time."""
    try:
        return safe_open(path, "pt")
    except FileNotFoundError:
        raise ValueError(f"the weights file {path} is missing") from None
    except (SafetensorError, OSError) as error:
        raise ValueError(f"the weights file {path} is truncated or damaged ({error})") from None
