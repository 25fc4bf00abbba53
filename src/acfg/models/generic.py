"""Loads a model through transformers: a masked language model of another family, or a checkpoint's own code."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from acfg.models.checkpoint import files
from acfg.models.checkpoint.families import Config, Family, find_family
from acfg.models.checkpoint.files import Stored, open_checkpoint
from acfg.models.checkpoint.tokenizer_files import convert_tokenizer, generation_config, load_tokenizer
from acfg.models.checkpoint.weights import DIFFERENT_HEAD
from acfg.models.model import Model, Source
from acfg.models.wrapping import CallableRunner

LOADERS = ("AutoModelForMaskedLM", "AutoModel", "AutoModelForCausalLM")  # transformers' classes, in order of preference
# Tensors that published encoders store, but that are not needed to predict masked tokens.
UNNEEDED_TENSORS = re.compile(
    r"pooler\.|seq_relationship\.|contact_head\.|\.position_(ids|embeddings\.weight)$|\.inv_freq$"
)
# Their code on the Hub is the network that acfg implements. A copy of it in a folder is compared with RELEASES.
AUTHORS = ("GSAI-ML", "Dream-org", "inclusionAI", "JetLM", "Gen-Verse", "dllm-hub", "kuleshov-group", "nvidia")
RELEASES = {
    "LLaDA": ("GSAI-ML/LLaDA-8B-Instruct", "GSAI-ML/LLaDA-8B-Base", "GSAI-ML/LLaDA-1.5"),
    "Dream": ("Dream-org/Dream-v0-Instruct-7B", "Dream-org/Dream-v0-Base-7B"),
}


def is_standard_masked_lm(config: Config) -> bool:
    """Whether transformers itself implements this masked language model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return str(config.get("model_type")) in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def check_supported(name: str, config: Config, trust_remote_code: bool) -> None:
    if is_standard_masked_lm(config):
        return
    if not config.get("auto_map"):
        raise ValueError(f"{name} has model_type {config.get('model_type')!r}, which is not a masked language model")
    if not trust_remote_code:
        raise ValueError(
            f"{name} has model_type {config.get('model_type')!r}, which needs the checkpoint's own code: "
            "read that code, then pass trust_remote_code=True (--trust-remote-code)"
        )


def has_changed_code(name: str, folder: Path, config: Config, family: Family) -> bool:
    """Whether the config names code for the network, other than what the family's authors published."""
    classes = [config["auto_map"][loader] for loader in LOADERS if loader in (config.get("auto_map") or ())]
    if not classes:
        return False
    repository, _, file = f"{classes[0].rpartition('.')[0]}.py".rpartition("--")
    if repository or not Path(name).is_dir():
        if (repository or name).partition("/")[0] in AUTHORS:
            return False
        if repository:
            return True
    if not (folder / file).exists():
        return False
    for release in RELEASES.get(family.name, ()):
        with suppress(ValueError, OSError):  # the Hub cannot be reached, or the release has no such file
            if (files.fetch(release, None, [file]) / file).read_bytes() == (folder / file).read_bytes():
                return False
    return True


def load_generic(
    name: str, source: Source, config: Config, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> Model:
    """Load a model through transformers. On the meta device, no weights are read."""
    import transformers

    folder, family = source.folder, find_family(config)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    auto_map = (config.get("auto_map") or {}) if trust_remote_code else {}
    loader: Any = getattr(transformers, next((loader for loader in LOADERS if loader in auto_map), LOADERS[0]))
    if device.type == "meta":
        with _in_transformers(name), device:
            hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            network = loader.from_config(hf_config, **options)
    else:
        with ExitStack() as stack:
            if key_mapping := _key_mapping(open_checkpoint(stack, folder)):
                options["key_mapping"] = key_mapping
        network = load_pretrained(name, loader, folder, config, options)

    limit = config.get("max_position_embeddings") or config.get("max_sequence_length") or sys.maxsize
    if family:  # we know a family's special tokens, whichever code runs its network
        tokenizer = load_tokenizer(source.tokenizer or folder, config, family, generation_config(folder))
    else:
        origin = str(source.tokenizer or folder)
        with _in_transformers(name):
            hf_tokenizer = transformers.AutoTokenizer.from_pretrained(origin, trust_remote_code=trust_remote_code)
        tokenizer = convert_tokenizer(origin, hf_tokenizer, [config, generation_config(folder)], checks_mask=True)
        # RoBERTa numbers positions from just after its padding id.
        reserved = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", None)
        limit = min(limit if reserved is None else limit - reserved - 1, hf_tokenizer.model_max_length)
    runner = CallableRunner(network.to(device).eval(), tokenizer.mask_id, device, shift=bool(family and family.shift))
    model_type, vocabulary = str(config.get("model_type")), getattr(network.config, "vocab_size", len(tokenizer))
    model = Model(name, runner, tokenizer, model_type, dtype, vocabulary, limit, is_standard_masked_lm(config), source)
    if trust_remote_code and device.type != "meta":
        try:
            model.logits([0, model.mask_id])  # code that was written for transformers 4 often fails only when it runs
        except Exception as error:
            raise ValueError(f"the code of {name} failed: {str(error) or repr(error)}") from error
    return model


def _key_mapping(tensors: dict[str, Stored]) -> dict[str, str]:
    """The `key_mapping` that makes transformers remove wrapper prefixes, such as `_orig_mod.`, from tensor names."""
    keys = {name: tensor.key for name, tensor in tensors.items()}
    # A checkpoint's own code may have a submodule named `module`. DistributedDataParallel prefixes every name.
    is_parallel = all(key.startswith("module.") for key in keys.values())
    key_mapping = {}
    for name, key in keys.items():
        if key != name and (is_parallel or key.replace("module.", "") != name.replace("module.", "")):
            key_mapping[f"^{re.escape(key)}$"] = name
    return key_mapping


@contextmanager
def _in_transformers(name: str) -> Iterator[None]:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # hides its harmless warning about unused pooler weights
    try:
        yield
    except Exception as error:  # transformers and remote code may raise any exception
        raise ValueError(f"transformers could not load {name}: {' '.join(str(error).split())[:300]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_pretrained(name: str, loader: Any, folder: Path, config: Config, options: dict[str, Any]) -> Any:
    """Load a network with a class of transformers, and check that the weights fit it exactly."""
    with _in_transformers(name):
        network, report = loader.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(f"the weights of {name} lack {min(report['missing_keys'])}: it is not a complete masked LM")
    if unused := [key for key in report["unexpected_keys"] if not UNNEEDED_TENSORS.search(key)]:
        raise ValueError(
            f"the weights of {name} hold {min(unused)}, which its network does not use: correct config.json, "
            "or save the weights without that tensor"
        )
    if is_standard_masked_lm(config) and getattr(network.config, "tie_word_embeddings", False):
        head = network.get_output_embeddings()
        if head is not None and not head.weight.equal(network.get_input_embeddings().weight):
            raise ValueError(DIFFERENT_HEAD.format(name))
    return network
