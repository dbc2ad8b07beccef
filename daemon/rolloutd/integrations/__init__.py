"""Recorders for the libraries that rollouts run on. None of those is imported until its recorder is needed."""
