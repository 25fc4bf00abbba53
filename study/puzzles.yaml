# Guidance on the puzzle model, at the default settings: nothing is tuned. docs/puzzle-model.md has the commands.
model: builtin:puzzles
tasks: [countdown:3, sudoku:4, sudoku:6, sudoku:8]
guidance: [none, static, adaptive, shallow]
batch_size: 64
