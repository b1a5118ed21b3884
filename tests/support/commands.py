"""For tests that run in several processes."""

import os
import socket
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "rankstack"]


def cli(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def assert_same_models(one, other):
    for name, figures in one.metrics["stages"].items():
        assert other.metrics["stages"][name]["metric"] == pytest.approx(figures["metric"], abs=0.005)
        assert other.metrics["stages"][name]["loss"] == pytest.approx(figures["loss"], abs=2e-3)
