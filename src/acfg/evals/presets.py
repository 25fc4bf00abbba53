"""The paper's ten benchmarks, and the evaluation protocols of the models' authors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PLANNING_SHOTS = 8
GPQA_ACCESS = (
    "GPQA is gated: accept its terms at https://huggingface.co/datasets/Idavidrein/gpqa and run `hf auth login`, "
    "or put its rows in gpqa/train.jsonl under --data-dir"
)


class Benchmark(NamedTuple):
    shots: int
    size: int  # of the whole evaluation split
    harness_folder: str  # indexing only this is much quicker than indexing all of the harness's tasks


PAPER_BENCHMARKS = {
    "mmlu": Benchmark(5, 14042, "mmlu/default"),
    "arc_challenge": Benchmark(0, 1172, "arc"),
    "hellaswag": Benchmark(0, 10042, "hellaswag"),
    "truthfulqa_mc2": Benchmark(0, 817, "truthfulqa"),
    "winogrande": Benchmark(5, 1267, "winogrande"),
    "piqa": Benchmark(0, 1838, "piqa"),
    "gsm8k": Benchmark(4, 1319, "gsm8k"),
    "gpqa_main_n_shot": Benchmark(5, 448, "gpqa/n_shot"),
}
# The benchmarks' full sizes. Results on fewer rows are marked as a subset.
SIZES = {"humaneval": 164, "ifeval": 541, "lambada_openai": 5153, "sciq": 1000, "mbpp": 500, "gsm8k_cot": 1319}
SIZES |= {"humaneval_instruct": 164, "mbpp_instruct": 500}
SIZES |= {name: each.size for name, each in PAPER_BENCHMARKS.items()}
SUITES = {
    "general": list(PAPER_BENCHMARKS)[:6],
    "reasoning": list(PAPER_BENCHMARKS)[6:],
    "planning": ["countdown", "sudoku"],
    "planning_generated": ["countdown_generated", "sudoku_generated"],
    "paper": [*PAPER_BENCHMARKS, "countdown", "sudoku"],
}


class Recipe(NamedTuple):
    """How a model's authors run one task. For what is None or absent, the task's default applies."""

    shots: int | None = None
    sampler: Mapping[str, Any] = {}
    samples: int | None = None
    static_scale: float | None = None
    first_metric: str | None = None  # the metric that averages and headlines use
    reads_letter: bool = False  # whether an answer such as "B. Paris" counts as its letter


class Preset(NamedTuple):
    recipes: Mapping[str, Recipe] = {}
    runs_instead: Mapping[str, str] = {}  # for a benchmark's name, the harness task that the authors use
    chat: bool = False
    context: int | None = None  # the most tokens for a prompt and its answer in a likelihood task


# github.com/ML-GSAI/LLaDA at b7e6c3565f194352da44b38dd12b6970597309f3: eval_llada_lm_eval.sh and eval_llada.py
_LLADA_SAMPLER = {"length": 1024, "stop_at_eos": False}
LLADA = Preset(
    {
        "mmlu": Recipe(5, samples=1, static_scale=0),
        "arc_challenge": Recipe(0, static_scale=0.5),
        "hellaswag": Recipe(0, static_scale=0.5),
        "truthfulqa_mc2": Recipe(0, static_scale=2),
        "winogrande": Recipe(5, static_scale=0),
        "piqa": Recipe(0, static_scale=0.5),
        "gpqa_main_n_shot": Recipe(5, static_scale=0.5),
        "gsm8k": Recipe(5, _LLADA_SAMPLER, static_scale=0),
        **dict.fromkeys(["minerva_math", "bbh", "humaneval", "mbpp"], Recipe(None, _LLADA_SAMPLER, static_scale=0)),
    }
)
# The same commit: EVAL.md and opencompass/examples/llada_instruct_*.py
_ZERO_SHOT_METRIC = "math_verify"  # MATH's exact_match needs a closing phrase that only few-shot examples show
LLADA_INSTRUCT = Preset(
    {
        "mmlu_generative": Recipe(5, {"length": 3}, reads_letter=True),
        "gsm8k": Recipe(4, {"length": 512, "defer_eos": True}),
        "minerva_math": Recipe(0, {"length": 512, "defer_eos": True}, first_metric=_ZERO_SHOT_METRIC),
        "humaneval_instruct": Recipe(0, {"length": 512, "defer_eos": True}),
        "mbpp_instruct": Recipe(3, {"length": 256, "defer_eos": True}),
        "ifeval": Recipe(0, {"length": 512, "defer_eos": True}),
    },
    {"mmlu": "mmlu_generative", "humaneval": "humaneval_instruct", "mbpp": "mbpp_instruct"},
    chat=True,
)
_IN_BLOCKS = {
    "gsm8k": Recipe(4, {"length": 256, "block": 8}),
    "minerva_math": Recipe(0, {"length": 512, "block": 64}, first_metric=_ZERO_SHOT_METRIC),
}
# github.com/DreamLM/Dream at fac0a7f2664b4adf0925fe682b7866923fa2d62b: eval/eval_dream_mc.sh and eval_dream_gen.sh.
# Dream's planning protocol is in planning.py.
_DREAM_SAMPLER = {"length": 512, "schedule": "dream", "order": "entropy", "top_p": 0.95}
DREAM = Preset(
    {
        **dict.fromkeys(["mmlu", "gpqa_main_n_shot", "winogrande"], Recipe(5)),
        **dict.fromkeys(["arc_easy", "arc_challenge", "hellaswag", "piqa", "race"], Recipe(0)),
        "gsm8k_cot": Recipe(8, _DREAM_SAMPLER | {"length": 256}),
        "minerva_math": Recipe(4, _DREAM_SAMPLER),
        "bbh": Recipe(3, _DREAM_SAMPLER),
        "humaneval": Recipe(0, _DREAM_SAMPLER | {"temperature": 0.2}),
        "mbpp": Recipe(3, _DREAM_SAMPLER | {"temperature": 0.2}),
    },
    {"gsm8k": "gsm8k_cot"},
    context=2048,
)
PRESETS = {
    "paper": Preset(),
    "llada": LLADA,
    "llada-instruct": LLADA_INSTRUCT,
    "llada-instruct-blocks": LLADA_INSTRUCT._replace(recipes={**LLADA_INSTRUCT.recipes, **_IN_BLOCKS}),
    "dream": DREAM,
}
