"""Evaluation, in three phases: tasks build every request, the model answers them into the run folder, tasks grade."""
