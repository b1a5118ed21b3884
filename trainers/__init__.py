"""The training loop, and what feeds it: folds, negatives and GBDT fitting."""
