"""Evaluation has three phases: tasks build all requests, the model answers them, and tasks grade the answers."""
