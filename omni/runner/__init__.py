"""Runs the scheduler's plans on a model, on a CPU or one GPU."""
