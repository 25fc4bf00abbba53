model: builtin:puzzles
dtype: float32
limit: 2
seed: 0
temperature: 1.0
order: random
sampler:
- smc: {reward: '@FIXTURES@/inputs/loops.py:has_minus', every: 0}
- smc: {reward: '@FIXTURES@/inputs/loops.py:has_minus', every: 4}
guidance: [none]
tasks: ['countdown_generated:3']
