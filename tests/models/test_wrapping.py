"""A user's own model: a module in training, another tokenizer, and a checkpoint's own code."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import nn

import acfg
from reference.checkpoint import TEMPLATE
from tests.models.test_checkpoints import fingerprint, logits, write_adapter
from tests.support import edit_json, plain_ids, random_ids

ROWS = [{"prompt": "Question:", "choices": ["a", "b"], "answer": "a"}]
SHAPE = {"length": 4, "steps": 4, "block": 4}
OWN_CODE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

class OwnConfig(PretrainedConfig):
    model_type = "{kind}"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(272, 272)
        self.post_init()

    def forward(self, input_ids):
        return self.table(input_ids)
"""


class Training(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(272, 8), nn.Linear(8, 272)
        self.dropout, self.frozen, self.norm = nn.Dropout(0.5), nn.Dropout(0.5).eval(), nn.BatchNorm1d(8)
        self.table, self.temperature = None, 1.0

    def forward(self, ids):
        if self.table is None:  # made at the first call and kept, as rotary tables are
            self.table = torch.linspace(1, 2, 64)[:, None]
        x = self.embedding(ids) * self.table[: ids.shape[1]]
        x = self.norm((x + x.mean(1, keepdim=True)).transpose(1, 2)).transpose(1, 2)
        return self.head(self.frozen(self.dropout(x))) / self.temperature


@pytest.fixture(params=["acfg", "tokenizers", "transformers", "folder"])
def tokenizer(request, tiny, tiny_folder):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    backend.enable_truncation(3)
    if request.param == "transformers":
        return PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="<|mdm_mask|>")
    return {"acfg": tiny.tokenizer, "tokenizers": backend, "folder": tiny_folder}[request.param]


@pytest.mark.parametrize("shift", [False, True])
def test_a_wrapped_callable_gives_the_plain_result(tiny, plain_tiny, tokenizer, shift):
    def aligned(ids):
        return plain_tiny(ids)[(torch.arange(len(ids)) - 1).clamp(min=0)] if shift else plain_tiny(ids)

    model = acfg.wrap(plain_tiny, tokenizer, 257 if isinstance(tokenizer, Tokenizer) else None, shift)
    (result,) = acfg.generate(model, "Hello <|turn|>", stop_at_eos=False, **SHAPE)
    assert result.ids == plain_ids(tiny, aligned, tiny.tokenizer.encode("Hello <|turn|>"), acfg.Adaptive(), **SHAPE)
    if isinstance(tokenizer, Tokenizer):  # the user's tokenizer is unchanged
        assert tokenizer.encode("<|turn|>abcd").ids[0] == 258 and tokenizer.truncation


def test_evaluation_does_not_change_a_module_in_training(tiny):
    module = Training()
    module.head.weight.grad = torch.ones(272, 8)
    modes, weights = (
        [part.training for part in module.modules()],
        json.dumps(module.state_dict(), default=torch.Tensor.tolist),
    )
    model, rng = acfg.wrap(module, tiny.tokenizer), torch.get_rng_state()
    first, second = (acfg.evaluate(model, ROWS, acfg.Adaptive()).items[0]["outputs"][0]["value"] for _ in range(2))
    assert first == second and torch.equal(rng, torch.get_rng_state())  # no dropout
    assert modes == [part.training for part in module.modules()] and False in modes and True in modes
    assert weights == json.dumps(module.state_dict(), default=torch.Tensor.tolist)
    assert (module.head.weight.grad == 1).all() and module.embedding.weight.grad is None
    module(torch.tensor([random_ids(5)])).sum().backward()
    assert module.embedding.weight.grad.any()
    module.to("meta")
    assert model.device.type == "meta"


def test_only_an_unchanged_module_reuses_answers(tiny, tmp_path):
    def computes(model):
        before = len(list(tmp_path.glob("answers/*")))
        acfg.evaluate(model, ROWS, None, tmp_path)
        return len(list(tmp_path.glob("answers/*"))) > before

    module = Training()
    module(torch.tensor([random_ids(5)]))
    model = acfg.wrap(module, tiny.tokenizer)
    assert computes(model) and not computes(model) and not computes(acfg.wrap(module.eval(), tiny.tokenizer))
    module.head.bias.data[0] += 1
    assert computes(model)
    module.temperature = 2.0
    assert computes(model) and computes(acfg.wrap(module, tiny.tokenizer, shift=True))
    bare = acfg.wrap(lambda ids: module(ids), tiny.tokenizer)
    assert computes(bare) and computes(bare)


def test_a_transformers_model_is_wrapped_with_its_limits_and_reused(tiny, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = acfg.wrap(BertForMaskedLM(BertConfig(vocab_size=272, max_position_embeddings=32, **sizes)), tiny.tokenizer)
    for _ in range(2):
        acfg.evaluate(model, ROWS, None, tmp_path)
    assert (model.name, model.max_length, len(list(tmp_path.glob("answers/*")))) == ("BertForMaskedLM", 32, 1)


def test_wrap_names_what_is_wrong(tiny, tiny_folder):
    backend = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    for arguments, cause in [
        (("a name", backend), "wrap takes a torch module"),
        ((print, backend), "mask_id is needed"),
        ((print, backend, 999), "999, is not in its vocabulary"),
        ((print, tiny.tokenizer, 5), "this tokenizer's mask is 257"),
        ((print, 5), "tokenizer must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            acfg.wrap(*arguments)
    assert acfg.wrap(print, backend, mask_id=260).mask_id == 260  # appended to the vocabulary


def test_the_tokenizer_may_come_from_another_folder(cli, tiny, tiny_folder, copy, tmp_path):
    other = shutil.copytree(tiny_folder, tmp_path / "other", ignore=shutil.ignore_patterns("model*", "config.json"))
    for path in copy.glob("tokenizer*"):
        path.unlink()
    assert acfg.generate(acfg.load(copy, tokenizer=other), "Hi", **SHAPE) == acfg.generate(tiny, "Hi", **SHAPE)
    assert cli("generate", "Hi", "--model", copy, "--tokenizer", other, "--length", 1)[0] == 0
    for _ in range(2):
        acfg.evaluate(acfg.load(copy, tokenizer=other), ROWS, None, tmp_path / "run")
        edit_json(other / "tokenizer_config.json", chat_template=TEMPLATE)
    assert len(list(tmp_path.glob("run/answers/*"))) == 2


@pytest.mark.parametrize(("kind", "shift"), [("llada", False), ("Dream", True), ("bert", False)])
def test_trusted_code_runs_though_the_model_type_is_known(copy, tmp_path, monkeypatch, kind, shift):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    table, ids = torch.randn(272, 272), random_ids(5)
    save_file({"table.weight": table}, copy / "model.safetensors", {"format": "pt"})
    (copy / f"own_{kind}.py").write_text(OWN_CODE.format(kind=kind))
    auto_map = {"AutoConfig": f"own_{kind}.OwnConfig", "AutoModel": f"own_{kind}.OwnModel"}
    edit_json(copy / "config.json", model_type=kind, auto_map=auto_map)
    edit_json(copy / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    model = acfg.load(copy, device="cpu", trust_remote_code=True)
    assert torch.equal(model.logits(ids), table[ids[:1] + ids[:-1] if shift else ids])


def add_code(folder, name, code):
    (folder / f"{name}.py").write_text(code)
    edit_json(folder / "config.json", auto_map={"AutoConfig": f"{name}.OwnConfig", "AutoModel": f"{name}.OwnModel"})


@pytest.mark.parametrize("option", ["quantize", "adapter", "compile"])
def test_an_option_that_needs_our_network_is_refused_with_changed_code(copy, tmp_path, option):
    options = {option: {"quantize": "int8", "adapter": write_adapter(tmp_path / "lora"), "compile": True}[option]}
    add_code(copy, "unused", "raise SystemExit")
    with pytest.raises(ValueError, match=f"{option} needs one of acfg's own.*leave out --trust-remote-code"):
        logits(copy, trust_remote_code=True, **options)


@pytest.fixture(autouse=True)
def releases(monkeypatch):
    """Stands for the authors' releases on the Hub."""
    monkeypatch.setattr("acfg.models.generic.RELEASES", releases := {})
    return releases


@pytest.mark.parametrize("place", ["a copy", "the authors' repository", "nowhere"])
def test_the_authors_own_code_runs_on_our_network(tiny, copy, tmp_path, releases, cli, place):
    repository = "GSAI-ML/LLaDA-8B-Base--" if place == "the authors' repository" else ""
    edit_json(copy / "config.json", auto_map={"AutoModel": f"{repository}modeling_llada.LLaDAModelLM"})
    if place == "a copy":
        (copy / "modeling_llada.py").write_text("raise SystemExit")
        releases["LLaDA"] = [str(tmp_path / "unreachable"), str(shutil.copytree(copy, tmp_path / "release"))]
    model = acfg.load(copy, device="cpu", trust_remote_code=True)
    assert acfg.generate(model, "Hi", cache="dual", **SHAPE) == acfg.generate(tiny, "Hi", cache="dual", **SHAPE)
    assert fingerprint(copy, trust_remote_code=True) == fingerprint(copy)
    flags = ["--model", copy, "--trust-remote-code", "--cache", "dual", "--limit", 1, "--dry-run"]
    assert cli("eval", "--tasks", "countdown_generated", *flags)[0] == 0


@pytest.mark.parametrize(
    ("fault", "old", "new"),
    [
        ("import", "import torch", "from transformers import no_such_name"),
        ("constructor", "self.post_init()", "config.no_such_name"),
        ("forward", "self.table(input_ids)", "self.config.no_such_name"),
    ],
)
def test_changed_code_that_fails_is_not_replaced(copy, tmp_path, monkeypatch, fault, old, new):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    save_file({"table.weight": torch.randn(272, 272)}, copy / "model.safetensors", {"format": "pt"})
    add_code(copy, f"fails_in_{fault}", OWN_CODE.format(kind="llada").replace(old, new))
    with pytest.raises(ValueError, match=r"no_such_name.*leave out --trust-remote-code"):
        acfg.load(copy, device="cpu", trust_remote_code=True)


@pytest.mark.parametrize(("kind", "cause"), [("sdar_moe", "does not run"), ("sdar", "cannot give a block mask")])
def test_trusted_code_that_would_give_wrong_results_is_refused(copy, kind, cause):
    add_code(copy, "own", "raise SystemExit")
    edit_json(copy / "config.json", model_type=kind)
    with pytest.raises(ValueError, match=cause):
        logits(copy, trust_remote_code=True)


def test_untrusted_code_never_runs(tiny, copy):
    add_code(copy, "own", "raise SystemExit")
    assert torch.equal(acfg.load(copy, device="cpu").logits([1, 2]), tiny.logits([1, 2]))


@pytest.mark.parametrize(("kind", "cause"), [("Dream", "pass shift=True"), ("sdar", "needs a block mask")])
def test_a_module_that_plain_calls_would_misread_is_refused(tiny, kind, cause):
    module = Training()
    module.config = SimpleNamespace(model_type=kind)
    for call in (module, module.forward):
        with pytest.raises(ValueError, match=cause):
            acfg.wrap(call, tiny.tokenizer)
    with pytest.raises(ValueError, match=cause):
        acfg.guided_logits(module, torch.tensor([[1, 2]]), None, mask_id=257)
    assert kind != "Dream" or acfg.wrap(module, tiny.tokenizer, shift=True)


def test_a_scored_answer_with_no_embedding_is_refused(tiny):
    module = Training()
    module.config = SimpleNamespace(vocab_size=258)
    with pytest.raises(ValueError, match="no embedding for it"):
        acfg.loglikelihood(acfg.wrap(module, tiny_with("zebra", tiny), 257), [("A ", "zebra")])


def tiny_with(word, tiny):
    tokenizer = Tokenizer.from_file(f"{tiny.name}/tokenizer.json")
    tokenizer.add_tokens([word])
    return tokenizer
