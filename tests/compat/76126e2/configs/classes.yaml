model: builtin:puzzles
dtype: float32
limit: 2
seed: 0
temperature: 1.0
tasks:
- countdown_generated:3:
    guidance:
    - none:
        steps: [5, 10]
    - shallow:
        scale: 0.5
        depth: 0.6
        sampler:
        - remdm: {eta: 0.1}
        - remdm: {eta: 0.2}
    - @FIXTURES@/inputs/mine.py:FarAndUnsure:
        option: [scale=0.5, 'near=0, 2']
    - @FIXTURES@/inputs/mine.py:LastFour:
        option: [scale=0.5]
    - @FIXTURES@/inputs/mine.py:Clipped:
        option: [scale=3.0, rho=0.7, scope="all", measure="max"]
    - @FIXTURES@/inputs/mine.py:SkipsLast:
        option: [scale=0.5]
    - @FIXTURES@/inputs/mine.py:MixOnly:
        option: [scale=0.5]
    - @FIXTURES@/inputs/mine.py:Strided:
        option: [stride=3, scale=1.0]
- sudoku_generated:10:
    order: random
    guidance:
    - none:
        steps: [5, 10]
    - adaptive: {scale: 0.5, rho: 0.7}
