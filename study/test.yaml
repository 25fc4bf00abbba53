# Step 2: each guidance's winner, and the best idea's, on the held-out items. The tuning is reused from step 1.
#
# Written down before the held-out items ran (one of LAMBADA's had run, in a trial of the config):
# - The idea is the one with the highest mean tuned score over the four tasks' tuning items: ShortPlausible.
# - The comparisons are those that `acfg report` makes by default, on each task's one metric: every guidance against
#   none; adaptive against static and random; short and the idea against adaptive. That is 36, corrected together.
# - Confidence matters on a task if adaptive is `better` than random there.
# - The idea wins if it is `better` than adaptive on at least two tasks, and `worse` on none.
# - large.yaml repeats none, adaptive and short on LAMBADA, at the settings chosen here. It is corrected by itself.
model: answerdotai/ModernBERT-base
out: runs/study
include_path: study/tasks
suffix: "."
tune: 0.2
tune_first: true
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
  study/ideas.py:ShortPlausible: *short
