# Each guidance at the setting that tune-roberta.yaml chose, on the test items. PLAN.md states the comparisons.
model: FacebookAI/roberta-base
out: runs/study/test-roberta
data_dir: runs/study/test-items
suffix: "."
tasks:
  lambada_openai:
    limit: 450
    metric: acc
    guidance:
      none:
      static: {scale: 0.5}
      adaptive: {scale: 1}
      short: {scale: 1}
      shallow: {scale: 1.5}
      study/guidances.py:StaticCut: {scale: 0.5}
      study/guidances.py:AdaptiveCut: {scale: 1}
      study/guidances.py:ShortCut: {scale: 1}
      study/guidances.py:ShallowCut: {scale: 1.5}
  sciq:
    metric: acc
    samples: 1
    guidance: {none: , static: {scale: 0.1}, adaptive: {scale: 0.1}, short: {scale: 0.5}, shallow: {scale: 0.1}}
  winogrande:
    limit: 500
    shots: 0
    samples: 1
    guidance: {none: , static: {scale: 0.5}, adaptive: {scale: 0.1}, short: {scale: 0.25}, shallow: {scale: 0.25}}
  runs/study/test-items/stories.jsonl:
    limit: 16
    length: 16
    judge: gpt2
    guidance: {none: , static: {scale: 0.25}, adaptive: {scale: 1}, short: {scale: 1}, shallow: {scale: 0.25}}
