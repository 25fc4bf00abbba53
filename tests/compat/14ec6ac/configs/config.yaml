model: @FIXTURES@/model
dtype: float32
limit: 2
seed: 0
tasks:
- @FIXTURES@/inputs/quiz.csv:
    metric: acc
    suffix: .
    system: Be brief.
    guidance:
    - none
    - short: {scale: 2.0, keep: 2}
    - negative: {negative_prompt: 'No, never', scale: 2.0}
    - model: {weak_model: weak, scale: 2.0, plausibility: 0.1}
    - @FIXTURES@/inputs/mine.py:EveryNth:
        option: ['stride=2, 3', scale=2.0]
- @FIXTURES@/inputs/written.jsonl:
    length: 6
    steps: [3, 6]
    weak_every: 2
    guidance:
    - none
    - adaptive: {scale: 2.0, rho: 0.7}
