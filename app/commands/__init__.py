"""One file a command. Each is a function of the Python API, which the CLI calls."""
