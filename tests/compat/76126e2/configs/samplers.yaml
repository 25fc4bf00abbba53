model: builtin:puzzles
dtype: float32
limit: 3
seed: 0
temperature: 1.0
order: random
sampler:
- default
- remdm
- smc
- @FIXTURES@/inputs/loops.py:sure_first: {sure: 0.5}
- @FIXTURES@/inputs/loops.py:sure_first: {sure: 0.9}
guidance:
- none
- adaptive: {scale: 0.5, rho: 0.7}
tasks: ['countdown_generated:3']
