"""The contracts that every layer shares. Nothing here imports torch."""
