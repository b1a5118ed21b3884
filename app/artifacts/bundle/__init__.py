"""The parts of a bundle for Kaggle: weights, wheels and the notebook."""
