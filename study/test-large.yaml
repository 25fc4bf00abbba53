# The winner, shallow, on a model 2.6 times the size. The settings are those that tune-modernbert.yaml chose.
model: answerdotai/ModernBERT-large
out: runs/study/test-large
data_dir: runs/study/test-items
suffix: "."
tasks:
  lambada_openai: {limit: 200, metric: acc}
guidance:
  none:
  adaptive: {scale: 0.25, rho: 0.7}
  short: {scale: 1, keep: 8}
  shallow: {scale: 1, depth: 0.625}
