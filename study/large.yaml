# Step 3: the main result on a model 2.6 times the size, at the settings that ModernBERT-base's tuning chose.
model: answerdotai/ModernBERT-large
out: runs/study-large
tasks: lambada_openai
limit: 400
suffix: "."
metric: acc
tune: 0.2
tune_first: true  # there is no grid, but this leaves the tuning items out
guidance:
  none:
  adaptive: {scale: 0.5, rho: 0.7}
  short: {scale: 1, keep: 8}
