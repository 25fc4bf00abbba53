# Table 1 of the A-CFG paper for LLaDA. For a pilot, add --limit 50. docs/first-run.md has the steps.
# The paper tunes w over these four values, at rho 0.7. Here 30% of each task's items choose it, and the verdicts come from the rest.
model: GSAI-ML/LLaDA-8B-Base
out: runs/paper-llada
tasks: [general, reasoning, countdown:4, sudoku:10]
guidance: [none, static, adaptive]
scale: [0.5, 1, 1.5, 2]
tune_first: true
