"""Loads through transformers: any other masked language model, and a checkpoint's own code."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import Config, find_family
from acfg.models.checkpoint.lora import holds_adapter
from acfg.models.checkpoint.shards import INDEX, SINGLE, Stored, open_checkpoint, weight_files
from acfg.models.checkpoint.tokenizer_files import ROLES, assemble, generation_config, load_tokenizer
from acfg.models.foreign import Foreign
from acfg.models.model import Model, Source
from acfg.util.logs import log

LOADERS = ("AutoModelForMaskedLM", "AutoModel", "AutoModelForCausalLM")  # of transformers, by preference
# Published encoders store these, and predicting masks has no use for them.
SPARE = re.compile(r"pooler\.|seq_relationship\.|\.position_ids$|\.inv_freq$")


def is_builtin(config: Config) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return str(config.get("model_type")) in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def check_supported(name: str, config: Config, trust_remote_code: bool) -> None:
    if is_builtin(config):
        return
    if not config.get("auto_map"):
        raise ValueError(f"{name} has model_type {config.get('model_type')!r}, which is not a masked language model")
    if not trust_remote_code:
        raise ValueError(
            f"{name} has model_type {config.get('model_type')!r}, which runs only on the code that comes with it: "
            "read that code, then pass trust_remote_code=True (--trust-remote-code)"
        )


def brings_code(folder: Path, config: Config) -> bool:
    """Whether its `auto_map` names a network, in a file that is there or in another repository."""
    named = [config["auto_map"][loader] for loader in LOADERS if loader in (config.get("auto_map") or ())]
    if not named:
        return False
    file = f"{named[0].rpartition('.')[0]}.py"
    if "--" in file or (folder / file).exists():
        return True
    log.warning("config.json's auto_map names %s, which is not in %s, so that code cannot run", file, folder)
    return False


def load_generic(
    name: str, source: Source, config: Config, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> Model:
    """On the meta device, no weights are read."""
    import transformers

    folder, family = source.folder, find_family(config)
    renaming = {}
    if device.type != "meta":
        with ExitStack() as stack:
            tensors = open_checkpoint(stack, folder, prefers_single=True)
        renaming = _renaming(tensors)
        source = source._replace(adapter_files=_other_weights(folder, config, tensors))
    own = (config.get("auto_map") or {}) if trust_remote_code else {}
    loader: Any = getattr(transformers, next((loader for loader in LOADERS if loader in own), LOADERS[0]))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its report of unused pooler weights would alarm for nothing
    try:
        if family is None:
            theirs = transformers.AutoTokenizer.from_pretrained(
                source.tokenizer or folder, trust_remote_code=trust_remote_code
            )
            backend = theirs.backend_tokenizer
        report: dict[str, Any] = {"missing_keys": [], "unexpected_keys": []}
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
        if device.type == "meta":
            with device:
                described = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
                network = loader.from_config(described, **options)
        else:
            if renaming:
                options["key_mapping"] = renaming
            network, report = loader.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except Exception as error:  # transformers and remote code raise all kinds
        raise ValueError(f"transformers could not load {name}: {' '.join(str(error).split())[:300]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    _check_loaded(name, report)
    if is_builtin(config) and device.type != "meta":
        _warn_if_untied(name, network)

    limit = config.get("max_position_embeddings") or config.get("max_sequence_length") or sys.maxsize
    if family:  # its framing and end tokens are known, whatever code runs its network
        tokenizer = load_tokenizer(source.tokenizer or folder, config, family, generation_config(folder))
    else:
        declared = {role: getattr(theirs, role, None) for role in ROLES}
        configs = [config, generation_config(folder)]
        tokenizer = assemble(str(source.tokenizer or folder), configs, backend, declared, theirs.chat_template, {})
        # RoBERTa numbers positions from just after its padding id.
        reserved = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", None)
        limit = min(limit if reserved is None else limit - reserved - 1, theirs.model_max_length)
    return Model(
        name,
        Foreign(network.to(device).eval(), tokenizer.mask_id, device, shift=bool(family and family.shift)),
        tokenizer,
        family=str(config.get("model_type")),
        dtype=dtype,
        vocabulary=getattr(network.config, "vocab_size", len(tokenizer)),
        max_length=limit,
        encoder=is_builtin(config),
        source=source,
    )


def _other_weights(folder: Path, config: Config, tensors: dict[str, Stored]) -> list[Path]:
    """The files that transformers reads beyond the usual ones. They are part of the model's fingerprint."""
    from transformers.utils import is_peft_available

    paths = {tensor.path for tensor in tensors.values()} - set(weight_files(folder))
    if (named := config.get("transformers_weights")) not in (None, SINGLE, INDEX):
        if not str(named).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"config.json sets transformers_weights to {named!r}: pickled weights are never loaded")
        log.warning("config.json sets transformers_weights, so %s runs in place of the usual weights", named)
        paths |= {folder / named, *folder.glob("*.safetensors")}
    if holds_adapter(folder) and is_peft_available():
        if not (folder / files.ADAPTER_WEIGHTS).exists():
            raise ValueError(f"{folder} holds an adapter, and pickled weights are never loaded: move it elsewhere")
        log.warning("%s also holds an adapter, which is applied. If the weights include it, move it elsewhere", folder)
        paths |= {folder / name for name in files.ADAPTER}
    elif holds_adapter(folder):
        log.warning("%s also holds an adapter, which is not applied: that needs the package peft", folder)
    return sorted(paths)


def _renaming(tensors: dict[str, Stored]) -> dict[str, str]:
    """Gives transformers a pattern for each name that holds a wrapper's."""
    keys = {name: tensor.key for name, tensor in tensors.items()}
    # A checkpoint's own code may call a part `module`. DistributedDataParallel's stands before every name.
    is_parallel = all(key.startswith("module.") for key in keys.values())
    renaming = {}
    for name, key in keys.items():
        if key != name and (is_parallel or key.replace("module.", "") != name.replace("module.", "")):
            renaming[f"^{re.escape(key)}$"] = name
    return renaming


def _check_loaded(name: str, report: dict[str, Any]) -> None:
    if report["missing_keys"]:
        raise ValueError(f"the weights of {name} lack {min(report['missing_keys'])}: it is not a whole masked LM")
    unused = sorted(key for key in report["unexpected_keys"] if not SPARE.search(key))
    if unused:
        log.warning("the network of %s has no place for %d of its tensors, such as %s", name, len(unused), unused[0])


def _warn_if_untied(name: str, network: Any) -> None:
    head = network.get_output_embeddings()
    if head is None or not getattr(network.config, "tie_word_embeddings", False):
        return
    if head.weight is not network.get_input_embeddings().weight:
        log.warning("config.json ties the head to the embedding, but %s stores a different head, which runs", name)
