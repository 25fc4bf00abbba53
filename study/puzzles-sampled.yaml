# Guidance under sampling in random order, against other ways to spend the same compute.
#
# The comparisons, fixed before any test item ran, are those that `acfg report` makes by default: each guidance against
# none and against adaptive, each unguided sampler against the default one, and each guidance against the best unguided
# sampler at equal cost.
model: builtin:puzzles
out: runs/study/puzzles-sampled
seed: 1
tune: 0.2
tune_first: true
batch_size: 64
tasks:
  countdown_generated:3: {limit: 500}
  sudoku_generated:4:
  sudoku_generated:5:
temperature: 1
order: random
scale: [0.5, 1, 2]
guidance:
  - none:
      sampler:
        - default
        - remdm
        # every=0 is best-of-n, by the model's own log-probability. Two particles are never resampled.
        - smc: {particles: 2, every: 0}
        - smc: {particles: 4, every: [0, 4]}
  - static
  - adaptive
  - short: {keep: 2}  # a whole Countdown prompt is shorter than the default of 8
  - shallow
  - study/guidances.py:StaticCut
  - study/guidances.py:AdaptiveCut
  - study/guidances.py:ShortCut: {keep: 2}
  - study/guidances.py:ShallowCut
