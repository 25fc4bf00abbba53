model: model
device: cpu
limit: 2
scale: 2
guidance:
  none:
  short: {keep: 2}
  negative: {negative_prompt: "No, never"}
  model: {weak_model: weak, plausibility: 0.1}
  inputs/mine.py:EveryNth: {stride: [2, 3]}
tasks:
  inputs/quiz.csv: {metric: acc, suffix: ".", system: Be brief.}
  inputs/written.jsonl:
    length: 6
    steps: [3, 6]
    weak_every: 2
    guidance: [none, adaptive]
