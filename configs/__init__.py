"""Bundled recipes by task, and profiles."""
