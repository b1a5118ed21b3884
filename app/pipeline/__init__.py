"""Runs a graph of stages on data: folds, training, scoring and validation, through the cache."""
