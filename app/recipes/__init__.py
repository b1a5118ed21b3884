"""From YAML files to a checked graph of stages."""
