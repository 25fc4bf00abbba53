"""Builds a `Tokenizer` from a checkpoint's files, without running any of its code."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from acfg.models.checkpoint.families import Config, Family
from acfg.models.tokenizer import Tokenizer
from acfg.util.reading import read_json

ROLES = ("bos_token", "eos_token", "pad_token", "mask_token", "sep_token", "cls_token", "unk_token")
# End-of-text tokens that some checkpoints use without declaring them.
END_TOKENS = ("<|endoftext|>", "<|dlm_pad|>")
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(
    folder: Path, config: Config, family: Family | None = None, generation: Any = None, mask: int | str | None = None
) -> Tokenizer:
    """Load the tokenizer in `folder`. `config` and `generation` are the model's config and generation config.

    `mask` overrides what the files say: an id, or a new token to add to the vocabulary.
    """
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    try:
        roles = read_json(folder / "special_tokens_map.json", optional=True)
    except ValueError:
        roles = {}  # it only repeats tokenizer_config.json, and a copy of LLaDA-8B-Base's is not valid JSON
    listed = {role: settings.get(role) or roles.get(role) for role in ROLES}
    declared = {role: token.get("content") if isinstance(token, dict) else token for role, token in listed.items()}
    backend = _read_backend(folder, settings)
    if isinstance(mask, str):
        backend.add_special_tokens([mask])
        mask = backend.token_to_id(mask)
    if mask is None:
        _check_mask_id(str(folder), config.get("mask_token_id"), backend, declared)
    else:
        config = config | {"mask_token_id": mask}
    if family and not declared["mask_token"]:
        declared["mask_token"] = family.mask_token
    if family and family.tokenizer and backend.get_vocab_size() == config["vocab_size"] - 1:
        backend.add_special_tokens([declared["mask_token"]])
    configs = [config, generation_config(folder), generation or {}]
    variables = declared | (family.template_options if family else {})
    tokenizer = _build_tokenizer(str(folder), configs, backend, variables, read_template(folder))
    if family and family.adds_bos_and_eos:
        # Use the tokenizer's BOS token, which differs from the one in config.json.
        tokenizer.prefix = _token_ids(backend, [declared["bos_token"]])
        tokenizer.scoring_suffix = _token_ids(backend, [declared["eos_token"]])
    if family and family.first_token and not tokenizer.prefix:
        tokenizer.prefix = _token_ids(backend, [family.first_token])
    return tokenizer


def read_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text("utf-8")
    template = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def has_vocabulary(folder: Path) -> bool:
    has_two_files = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    return has_two_files or (folder / "tokenizer.json").exists()


def _check_mask_id(origin: str, mask_id: Any, backend: tokenizers.Tokenizer, declared: dict[str, str | None]) -> None:
    own = _token_ids(backend, [declared["mask_token"]])
    if mask_id is not None and own not in ([], [mask_id]):
        raise ValueError(
            f"the config has mask_token_id {mask_id}, but the mask token of {origin} is {declared['mask_token']}"
            f", with id {own[0]}: change the one that the model was not trained with"
        )


def convert_tokenizer(origin: str, tokenizer: Any, configs: list[Config], checks_mask: bool = False) -> Tokenizer:
    """From a tokenizer of transformers or tokenizers. It is copied, since acfg changes its settings."""
    backend = tokenizers.Tokenizer.from_str(_backend_of(tokenizer).to_str())
    declared, mask_id = {role: getattr(tokenizer, role, None) for role in ROLES}, configs[0].get("mask_token_id")
    if checks_mask:
        _check_mask_id(origin, mask_id, backend, declared)
    elif mask_id is None and declared["mask_token"] is None:
        raise ValueError("mask_id is needed: the tokenizer does not say which token is its mask")
    elif mask_id == backend.get_vocab_size():  # the mask token comes after the vocabulary, as in MDLM
        backend.add_special_tokens(["<|acfg_mask|>"])
    return _build_tokenizer(origin, configs, backend, declared, getattr(tokenizer, "chat_template", None))


def _backend_of(tokenizer: Any) -> tokenizers.Tokenizer:
    """The fast tokenizer inside one of transformers'. For an alphabet without one, such as ESM's, it is built here."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if isinstance(backend, tokenizers.Tokenizer):
        return backend
    vocabulary = tokenizer.get_vocab() if hasattr(tokenizer, "all_special_tokens") else {}
    if not vocabulary or any(len(token) > 1 and token[0] != "<" for token in vocabulary):
        raise ValueError(
            f"tokenizer must be a fast transformers tokenizer, a tokenizers.Tokenizer or a path, not {tokenizer!r:.80}"
        )
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, tokenizer.unk_token))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S"), "removed", invert=True)  # each letter by itself
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(list(tokenizer.all_special_tokens))
    letter = next(token for token in vocabulary if len(token) == 1)
    framed = tokenizer.convert_ids_to_tokens(tokenizer.encode(letter))
    backend.post_processor = processors.TemplateProcessing(
        ["$A" if token == letter else token for token in framed],
        special_tokens=[(token, vocabulary[token]) for token in framed if token != letter],
    )
    return backend


def generation_config(folder: Path) -> Config:
    return read_json(folder / "generation_config.json", optional=True)


def _build_tokenizer(
    origin: str, configs: list[Config], backend: tokenizers.Tokenizer, declared: dict[str, Any], template: str | None
) -> Tokenizer:
    """The model's config comes first. `declared` has the template's variables, such as the special tokens."""
    mask_id = configs[0].get("mask_token_id")
    if mask_id is None:
        mask_id = next(iter(_token_ids(backend, [declared["mask_token"]])), None)
    if isinstance(mask_id, int) and (mask_id < 0 or backend.id_to_token(mask_id) is None):
        raise ValueError(f"{origin} has no mask token: the model's mask id, {mask_id}, is not in its vocabulary")
    if not isinstance(mask_id, int):
        raise ValueError(
            f"{origin} has no mask token: set mask_token_id in config.json, or mask_token in "
            "tokenizer_config.json, to a token of its vocabulary"
        )
    end_ids = _token_ids(backend, [declared["eos_token"], *END_TOKENS])
    for source in configs:
        eos = source.get("eos_token_id")
        if eos is not None:
            end_ids += eos if isinstance(eos, list) else [eos]
    variables = {name: value for name, value in declared.items() if value not in (None, "")}
    return Tokenizer(backend, mask_id, end_ids, template, variables)


def _token_ids(backend: tokenizers.Tokenizer, tokens: list[str | None]) -> list[int]:
    return [i for token in tokens if token and (i := backend.token_to_id(token)) is not None]


def _read_backend(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    single_file = folder / "tokenizer.json"
    if not has_vocabulary(folder):
        raise ValueError(f"{folder} has no tokenizer: neither tokenizer.json, nor vocab.json and merges.txt")
    try:
        backend = tokenizers.Tokenizer.from_file(str(single_file)) if single_file.exists() else _qwen2_backend(folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"the tokenizer in {folder} cannot be read: {error}") from None

    listed = read_json(folder / "added_tokens.json", optional=True)
    added: dict[int, Any] = {i: {"content": text, "special": True, "normalized": False} for text, i in listed.items()}
    added |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    present = backend.get_added_tokens_decoder()
    for i, token in sorted(added.items()):
        if i not in present:
            backend.add_tokens([AddedToken(**token)])
        if backend.token_to_id(token["content"]) != i:
            raise ValueError(f"the tokenizer files in {folder} disagree on the id of {token['content']!r}")
    return backend


def _qwen2_backend(folder: Path) -> tokenizers.Tokenizer:
    """Build Qwen2's byte-level BPE, as Dream's remote code does. Dream has only vocab.json and merges.txt."""
    backend = tokenizers.Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    backend.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(QWEN2_SPLIT), "isolated"), to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend
