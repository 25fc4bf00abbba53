# Each guidance at the setting that tune-modernbert.yaml chose, on the test items. PLAN.md states the comparisons.
model: answerdotai/ModernBERT-base
out: runs/study/test-modernbert
data_dir: runs/study/test-items
suffix: "."
tasks:
  lambada_openai:
    limit: 600
    metric: acc
    guidance:
      none:
      static: {scale: 0.25}
      adaptive: {scale: 0.25, rho: 0.7}
      short: {scale: 1, keep: 8}
      shallow: {scale: 1, depth: 0.625}
      study/guidances.py:StaticCut: {scale: 0.25}
      study/guidances.py:AdaptiveCut: {scale: 1, rho: 0.7}
      study/guidances.py:ShortCut: {scale: 2, keep: 8}
      study/guidances.py:ShallowCut: {scale: 1, depth: 0.625}
      study/guidances.py:ShallowClipped: {scale: 2}
  sciq:
    metric: acc
    samples: 1
    guidance:
      none:
      static: {scale: 0.3}
      adaptive: {scale: 0.5, rho: 0.7}
      short: {scale: 1, keep: 8}
      shallow: {scale: 2, depth: 0.75}
      study/guidances.py:ShallowClipped: {scale: 2}
  winogrande:
    limit: 800
    shots: 0
    samples: 1
    guidance:
      none:
      static: {scale: 1.5}
      adaptive: {scale: 0.1, rho: 0.7}
      short: {scale: 1, keep: 16}
      shallow: {scale: 1, depth: 0.875}
      study/guidances.py:ShallowClipped: {scale: 0.5}
  runs/study/test-items/stories.jsonl:
    limit: 24
    length: 16
    judge: gpt2
    guidance:
      none:
      static: {scale: 0.25}
      adaptive: {scale: 1}
      short: {scale: 1}
      shallow: {scale: 0.25}
      study/guidances.py:StaticCut: {scale: 0.25}
      study/guidances.py:AdaptiveCut: {scale: 1}
      study/guidances.py:ShortCut: {scale: 1}
      study/guidances.py:ShallowCut: {scale: 1}
