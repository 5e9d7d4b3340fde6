import csv

import pandas as pd
import pytest

from canter.core.spreadsheet import as_spreadsheet_text, write_csv


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", "  =1"])
def test_a_formula_becomes_text(text):
    assert as_spreadsheet_text(text) == f"'{text}"


def test_a_table_keeps_its_numbers_gaps_and_plain_text(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "é,\r=2", None], "reward": [-1.5, None, 2.0], "mixed": [-1, "-1", None]})
    write_csv(table, tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=name", "reward", "mixed"], ["'=1+1", "-1.5", "-1"], ["é,\r=2", "", "'-1"], ["", "2.0", ""]]
    assert table["=name"][0] == "=1+1"
