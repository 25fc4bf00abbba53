"""Trains `builtin:puzzles`. docs/puzzle-model.md is its model card."""
