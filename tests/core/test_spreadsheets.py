import csv

import pandas as pd
import pytest

from rankstack.core.spreadsheets import unescape, write_csv

FORMULAS = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "  =1", "\tx", "\r=1", "\uff1d1", "'=1"]
TEXTS = ["-12", "+1.5", "a=b", "'tis", "007", "a\r=1", "a\n=1", 'a",=1']


@pytest.mark.parametrize("text", FORMULAS + TEXTS)
def test_only_what_would_run_is_escaped_and_that_can_be_undone(text, tmp_path):
    write_csv(pd.DataFrame({text: [text], "gain": [-1e-9]}), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    written = f"'{text}" if text in FORMULAS else text
    assert rows == [[written, "gain"], [written, "-1e-09"]]
    assert unescape(written) == text
