"""Runs the command line in a process of its own."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "rankstack"]


def cli(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)
