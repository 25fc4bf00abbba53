# Every setting and idea, on the tuning items. choose.py reads the scores.
model: answerdotai/ModernBERT-base
out: runs/study/tune-modernbert
data_dir: runs/study/tuning-items
suffix: "."
guidance: &uncut
  none:
  static: &static {scale: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2]}
  adaptive: &adaptive {scale: &six [0.1, 0.25, 0.5, 1, 1.5, 2], rho: [0.3, 0.7]}
  short: &short {scale: &four [0.25, 0.5, 1, 2], keep: [3, 8, 16]}
  shallow: &shallow {scale: *four, depth: [0.625, 0.75, 0.875]}
  study/guidances.py:ShortAndShallow: {scale: *four}
  study/guidances.py:EarlyExit: {scale: *four}
  study/guidances.py:ShallowByEntropy: {scale: *four}
  study/guidances.py:ShallowClipped: {scale: *four}
tasks:
  lambada_openai:
    limit: 200
    metric: acc
    guidance:
      <<: *uncut
      study/guidances.py:StaticCut: *static
      study/guidances.py:AdaptiveCut: *adaptive
      study/guidances.py:ShortCut: *short
      study/guidances.py:ShallowCut: *shallow
  # The cut does not change a likelihood.
  sciq: {limit: 70, metric: acc, samples: 1}
  winogrande: {limit: 400, shots: 0, samples: 1}
  # Settings share no passes once their texts differ, so this grid is small.
  runs/study/tuning-items/stories.jsonl:
    limit: 12
    length: 16
    judge: gpt2
    guidance:
      none:
      static: &two {scale: [0.25, 1]}
      adaptive: {scale: [0.25, 1], rho: 0.7}
      short: {scale: [0.25, 1], keep: 8}
      shallow: {scale: [0.25, 1], depth: 0.75}
      study/guidances.py:StaticCut: *two
      study/guidances.py:AdaptiveCut: *two
      study/guidances.py:ShortCut: *two
      study/guidances.py:ShallowCut: *two
