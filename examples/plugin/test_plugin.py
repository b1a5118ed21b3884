from pathlib import Path

from rankstack.testing import check_head, check_task

DATA = Path(__file__).parent / "data"


def test_the_task():
    check_task("tickets", DATA)


def test_the_head():
    check_head("weighted", "tickets", DATA, input="recall", features=["recall"])
