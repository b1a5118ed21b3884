"""Other processes and machines, for training and for scoring."""
