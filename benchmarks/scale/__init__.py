"""Time and memory at full size, on generated data."""
