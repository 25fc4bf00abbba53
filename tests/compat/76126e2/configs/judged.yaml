model: @FIXTURES@/model
dtype: float32
seed: 0
judge: @FIXTURES@/judge
length: 6
temperature: 1.0
guidance:
- none
- shallow: {scale: 0.5, depth: 0.75}
tasks: [@FIXTURES@/inputs/prompts.txt]
