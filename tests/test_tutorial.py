import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STEP = re.compile(r"```(sh|python)\n(.*?)```\n\n```text\n(.*?)```", re.DOTALL)
SCORE = re.compile(r"(?<![\d+-])[01]\.\d{4}")


def outline(text):
    """Each line's first two words. Figures and the rules under headers change with the machine."""
    return [re.sub(r"\d+\.\d+|─+", "", line).split()[:2] for line in text.splitlines() if line.strip()]


@pytest.mark.slow
def test_its_commands_print_what_it_shows(pytestconfig, tmp_path):
    page = (pytestconfig.rootpath / "docs" / "tutorial.md").read_text()
    steps = STEP.findall(page)
    assert len(steps) == page.count("```") / 4
    shutil.copytree(pytestconfig.rootpath / "tasks/retrieval/sample", "tasks/retrieval/sample")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    for number, (language, code, shown) in enumerate(steps):
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        folder = tmp_path / "runs/tutorial" if number else tmp_path  # the first step goes there
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        assert outline(result.stdout)[: len(outline(shown))] == outline(shown)
        ours, theirs = (list(map(float, SCORE.findall(text))) for text in (result.stdout, shown))
        assert ours == pytest.approx(theirs, abs=0.1)
    assert "The worst queries" in (tmp_path / "runs/tutorial/report.html").read_text()
