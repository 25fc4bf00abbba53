# The scale of each guidance, on the tuning items. rho, keep and depth are the defaults, since each value costs a pass.
model: FacebookAI/roberta-base
out: runs/study/tune-roberta
data_dir: runs/study/tuning-items
suffix: "."
scale: [0.1, 0.25, 0.5, 1, 1.5, 2]
guidance: [none, static, adaptive, short, shallow]
tasks:
  lambada_openai:
    limit: 150
    metric: acc
    guidance:
      - none
      - static
      - adaptive
      - short
      - shallow
      - study/guidances.py:StaticCut
      - study/guidances.py:AdaptiveCut
      - study/guidances.py:ShortCut
      - study/guidances.py:ShallowCut
  sciq: {limit: 50, metric: acc, samples: 1}
  winogrande: {limit: 300, shots: 0, samples: 1}
