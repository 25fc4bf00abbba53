# The evaluation protocols of the models' authors. The keys are the fields of `Preset` and `Recipe` in spec.py.
paper: {}

# github.com/ML-GSAI/LLaDA at b7e6c3565f194352da44b38dd12b6970597309f3: eval_llada_lm_eval.sh and eval_llada.py
llada:
  recipes:
    mmlu: {shots: 5, samples: 1, static_scale: 0}
    arc_challenge: {shots: 0, static_scale: 0.5}
    hellaswag: {shots: 0, static_scale: 0.5}
    truthfulqa_mc2: {shots: 0, static_scale: 2}
    winogrande: {shots: 5, static_scale: 0}
    piqa: {shots: 0, static_scale: 0.5}
    gpqa_main_n_shot: {shots: 5, static_scale: 0.5}
    gsm8k: {shots: 5, sampler: &llada {length: 1024, stop_at_eos: false}, static_scale: 0}
    minerva_math: {sampler: *llada, static_scale: 0}
    bbh: {sampler: *llada, static_scale: 0}
    humaneval: {sampler: *llada, static_scale: 0}
    mbpp: {sampler: *llada, static_scale: 0}

# The same commit: EVAL.md and opencompass/examples/llada_instruct_*.py
# MATH's exact_match needs a closing phrase that only few-shot examples show, so math_verify comes first.
llada-instruct: &instruct
  chat: true
  runs_instead: {mmlu: mmlu_generative, humaneval: humaneval_instruct, mbpp: mbpp_instruct}
  recipes: &instruct_recipes
    mmlu_generative: {shots: 5, sampler: {length: 3}, reads_letter: true}
    gsm8k: {shots: 4, sampler: {length: 512, defer_eos: true}}
    minerva_math: {shots: 0, sampler: {length: 512, defer_eos: true}, first_metric: math_verify}
    humaneval_instruct: {shots: 0, sampler: {length: 512, defer_eos: true}}
    mbpp_instruct: {shots: 3, sampler: {length: 256, defer_eos: true}}
    ifeval: {shots: 0, sampler: {length: 512, defer_eos: true}}

llada-instruct-blocks:
  <<: *instruct
  recipes:
    <<: *instruct_recipes
    gsm8k: {shots: 4, sampler: {length: 256, block: 8}}
    minerva_math: {shots: 0, sampler: {length: 512, block: 64}, first_metric: math_verify}

# github.com/DreamLM/Dream at fac0a7f2664b4adf0925fe682b7866923fa2d62b: eval/eval_dream_mc.sh and eval_dream_gen.sh
# Dream's planning protocol is in tasks/planning.py.
dream:
  context: 2048
  runs_instead: {gsm8k: gsm8k_cot}
  recipes:
    mmlu: {shots: 5}
    gpqa_main_n_shot: {shots: 5}
    winogrande: {shots: 5}
    arc_easy: {shots: 0}
    arc_challenge: {shots: 0}
    hellaswag: {shots: 0}
    piqa: {shots: 0}
    race: {shots: 0}
    minerva_math: {shots: 4, sampler: &dream {length: 512, schedule: dream, order: entropy, top_p: 0.95}}
    gsm8k_cot: {shots: 8, sampler: {<<: *dream, length: 256}}
    bbh: {shots: 3, sampler: *dream}
    humaneval: {shots: 0, sampler: {<<: *dream, temperature: 0.2}}
    mbpp: {shots: 3, sampler: {<<: *dream, temperature: 0.2}}
