model: builtin:puzzles
dtype: float32
limit: 7
seed: 0
tune_first: true
tune_sampler: true
temperature: [0.0, 1.0]
steps: [5, 10]
guidance:
- none
- adaptive: {scale: 0.5, rho: 0.7}
tasks: ['countdown_generated:3']
