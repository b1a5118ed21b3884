"""Faster ways to compute what plain transformers does. Each is checked against it as a model loads."""
