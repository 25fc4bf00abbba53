"""The signatures, fields and flags that the release added or extended, written as in ../surface.py.

Entries are never changed or removed.
"""

from .. import surface as earlier

BATCH = "batch_size=None, batch_tokens=16384"
SCHEDULE = "*, interval=None, final_scale=None, plausibility=None"
SIGNATURES = {
    "load": earlier.SIGNATURES["load"] + ", tokenizer=None, family=None",
    "wrap": "module_or_callable, tokenizer, mask_id=None, shift=False, name=None, *, max_length=None, device=None",
    "Model.logits": "self, ids, block=None",
    "Guidance": f"scale=None, {SCHEDULE}",
    "Guidance.hide": "self, view",
    "Guidance.weaken": "self, view",
    "Guidance.mix": "self, cond, weak, scale",
    "Adaptive": f"scale=0.5, rho=0.7, scope='all', measure='max', {SCHEDULE}",
    "Static": f"scale=0.5, {SCHEDULE}",
    "RandomRemask": f"scale=0.5, rho=0.7, scope='all', {SCHEDULE}",
    "ShortContext": f"scale=0.5, keep=8, {SCHEDULE}",
    "NegativePrompt": f"prompt, scale=0.5, {SCHEDULE}",
    "WeakModel": f"model, scale=0.5, {SCHEDULE}",
    "Weak": "ids, offset=0, model=None",
    "View.encode_prompt": "self, prompt",
    "guided_logits": earlier.SIGNATURES["guided_logits"] + ", *, block=None",
    "loglikelihood": earlier.SIGNATURES["loglikelihood"] + ", suffix='', block=None, exact_cache=True",
    "rolling_loglikelihood": earlier.SIGNATURES["rolling_loglikelihood"] + ", block=None",
    "evaluate": (
        "model, tasks, guidances, out=None, limit=None, shots=None, samples=128, seed=0, data_dir=None, *, chat=None,"
        " system=None, seeds=(), per_task=None, metric=None, tune=None, tune_first=False, tune_only=False,"
        f" tune_random=False, preset='paper', instructions=None, include_path=None, allow_unsafe_code=False, {BATCH}"
    ),
    "open_run": "folder",
    "compare": "*runs, baseline=None, tune=None",
    "Report.text": "self, format='markdown'",
    "Report.write": "self, folder, plots=()",
}

DATACLASS_FIELDS = {
    "Adaptive": "scale rho scope measure interval final_scale plausibility",
    "Static": "scale interval final_scale plausibility",
    "RandomRemask": "scale rho scope interval final_scale plausibility",
    "ShortContext": "scale keep interval final_scale plausibility",
    "NegativePrompt": "prompt scale interval final_scale plausibility",
    "WeakModel": "model scale interval final_scale plausibility",
    "View": "ids visible doubt progress mask_id lead",
    "Weak": "ids offset model",
    "Trace": "ids answer mask_id guidance steps pieces model",
}

OTHER_NAMES = ["Run", "Report"]

MODEL = {"--tokenizer": ("some/tokenizer", None), "--family": ("llada2.1", None)}
GUIDANCE = {
    "--plausibility": ("0.1", None),
    "--keep": ("4", 8),
    "--negative-prompt": ("No, never", None),
    "--weak-model": ("some/model", None),
    "--option": ("stride=2", None),
}
SUFFIX = {"--suffix": (".", "")}
CHAT = {"--chat --no-chat": (None, None)}
SAMPLER = SUFFIX | {
    "--stop-at-eos --no-stop-at-eos": (None, True),
    "--factor": ("1.5", None),
    "--entropy-bound": ("0.5", None),
    "--lookback": ("8", 48),
    "--lookback-every": ("2", None),
    "--weak-every": ("2", None),
    "--weak-lag --no-weak-lag": (None, False),
    "--steps-per-block": ("2", None),
    "--edit-threshold": ("0.5", None),
    "--post-steps": ("2", 16),
    "--min-reveal": ("2", 1),
    "--exact-cache --no-exact-cache": (None, True),
    "--speed": ("fast", "exact"),
}
SHAPE = ("--seed", "--temperature", "--top-k", "--top-p", "--order", "--stop", "--length", "--block")

FLAGS = {
    "generate": {**MODEL, **GUIDANCE, **SAMPLER, "--out": ("answers.jsonl", None)},
    "chat": {**MODEL, **GUIDANCE, **SAMPLER, **CHAT},
    "score": {**MODEL, **GUIDANCE, **SUFFIX, "--block": ("4", None)},
    "eval": {
        **MODEL,
        **GUIDANCE,
        **SAMPLER,
        "--keep": ("2,4", 8),
        "--steps": ("4,8", None),
        "--speed": ("exact,fast", "exact"),
        "--cache": ("none,near", "none"),
        "--config": ("inputs/study.yaml", None),
        "--seeds": ("1,2", None),
        "--system": ("Be brief.", None),
        "--metric": ("acc", None),
        "--tune": ("0.5", 0.3),
        "--tune-first --no-tune-first": (None, False),
        "--tune-only --no-tune-only": (None, False),
        "--tune-random --no-tune-random": (None, False),
    },
    "grade": {"--allow-unsafe-code": (None, False)},
    "report": {"--plots": ("pdf,svg", None), "--baseline": ("static", None), "--format": ("paper-latex", "terminal")},
    "speed": {
        **earlier.MODEL,
        **earlier.GUIDANCE,
        **earlier.BATCH,
        **earlier.JSON,
        **{flag: earlier.SAMPLER[flag] for flag in SHAPE},
        **MODEL,
        **GUIDANCE,
        **SUFFIX,
        **CHAT,
        "--input": ("-", None),
        "--limit": ("8", 4),
        "--tolerance": ("0.25", 0.5),
        "--rounds": ("1", 3),
    },
    "serve": {
        **MODEL,
        **GUIDANCE,
        **SAMPLER,
        **CHAT,
        "--ignore-tools": (None, False),
        "--drain-seconds": ("5", 30),
        "--log-requests --no-log-requests": (None, True),
    },
}
