"""One architecture a file: its settings, inputs, scores and loss."""
