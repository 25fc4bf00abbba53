# Step 1: every guidance and every idea, on the tuning items alone.
model: answerdotai/ModernBERT-base
out: runs/study
include_path: study/tasks
suffix: "."
tune: 0.2
tune_only: true
tune_random: true
tasks:
  lambada_openai: {limit: 1500, metric: acc}
  sciq: {limit: 500, metric: acc, samples: 1}
  sciq_no_passage: {limit: 700, samples: 1}
  sciq_closed_book: {limit: 700}
guidance:
  none:
  static: {scale: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2]}
  random: {scale: &six [0.25, 0.5, 1, 1.5, 2, 3], rho: [0.3, 0.7]}
  adaptive: {scale: *six, rho: [0.3, 0.7]}
  short: &short {scale: [0.25, 0.5, 1, 2], keep: [3, 8, 24]}
  study/ideas.py:MaskFarAndUnsure: {scale: *six}
  study/ideas.py:DropFarAndUnsure: {scale: *six}
  study/ideas.py:ShortAndRemasked: {scale: *six}
  study/ideas.py:ShortByShare: {scale: *six}
  study/ideas.py:ShortPlausible: *short
  study/ideas.py:ShortByEntropy: *short
  study/ideas.py:ShortWithFloor: *short
