"""Fits a saved run to a time budget, and searches the settings of a recipe."""
