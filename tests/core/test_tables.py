import csv
import io
import unicodedata

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankstack import UserError
from rankstack.core.tables import read_table

CLEAN = 'ItemId,Item Text\n0,None\n12,"two\nlines, a comma; and more"\n7,007\n'
COLUMNS = ["ItemId", "Item Text"]
EXPECTED = [("0", "None"), ("12", "two\nlines, a comma; and more"), ("7", "007")]


def read(path):
    table = read_table(path, COLUMNS)
    return list(zip(table.ids("ItemId"), table.rows["Item Text"], strict=True))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        'ItemId;Item Text\n0;None\n12,0;"two\nlines, a comma; and more"\n7;007',
        'ItemId\tItem Text\n0\tNone\n12\t"two\nlines, a comma; and more"\n7\t007\n',
        CLEAN.replace("ItemId,Item Text", '" item_id ","ITEMTEXT"'),
        'Note,Item Text,ItemId\nx,None,0\n,"two\nlines, a comma; and more",12\ny,007,7\n',
        CLEAN.replace("7,007", "\n,\n7,007") + "\n\n",
        "Export of items, 2024\n\n" + CLEAN,
        CLEAN.replace("12,", " 12.0 ,"),
    ],
    ids=["clean", "bom", "crlf", "semicolons", "tabs", "header", "columns", "blank rows", "title", "float ids"],
)
def test_files_as_people_save_them_read_the_same(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read(tmp_path / "t.csv") == EXPECTED


def test_parquet_and_json_lines_read_like_csv(tmp_path):
    table = pd.DataFrame([(int(number), text) for number, text in EXPECTED], columns=COLUMNS)
    table.to_parquet(tmp_path / "t.parquet")
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    assert read(tmp_path / "t.parquet") == read(tmp_path / "t.jsonl") == EXPECTED


def test_hex_ids_stay_text(tmp_path):
    (tmp_path / "t.csv").write_text("id\n12345678\n1e100000\n00012\n")
    assert read_table(tmp_path / "t.csv", ["id"]).ids("id").tolist() == ["12345678", "1e100000", "00012"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("007", "é").encode("cp1252"), r"t\.csv, line 5: not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"ItemId,Item Txet\n1,a\n", "no column is called Item Text. It has: ItemId, Item Txet"),
        (b"ItemId,Item Text\n1,a\n2,b,c\n", "row 3: 3 cells under a header of 2"),
        (b'ItemId,Item Text\n1,"a\n2,b\n', "row 2: not readable as CSV"),
        (b"ItemId,Item Text,item id\n1,a,2\n", "more than one column is called ItemId"),
        (b"ItemId,Item Text\n,a\n", "row 2: ItemId '' is empty"),
        (b"", "no column is called ItemId"),
    ],
)
def test_ambiguous_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "t.csv")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives(tmp_path, texts, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([COLUMNS, *enumerate(texts)])
    (tmp_path / "t.csv").write_bytes(buffer.getvalue().encode())
    assert [text for _, text in read(tmp_path / "t.csv")] == [unicodedata.normalize("NFC", text) for text in texts]
