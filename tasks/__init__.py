"""One folder a task: read, describe, decode, measure, submit."""
