import csv
import io
import unicodedata

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankstack import UserError
from rankstack.core import compressed
from rankstack.core.tables import read_table, table_of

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


@pytest.mark.parametrize(
    "texts",
    [
        ['"Heroes" is an album', "plain"],
        ['"Heroes"', "plain"],
        ['"Well, yes"', "no, never"],
        ['"never closed', "plain", "more"],
        ['"opened here', "plain", 'a 12"', "more"],
        ['"opened here', 'a 12"', "more"],
        ['say "hi"', '"a ""b"" c"'],
    ],
)
def test_a_plain_tsv_keeps_its_quotation_marks(tmp_path, texts):
    rows = [(f"p{number}", text) for number, text in enumerate(texts)]
    (tmp_path / "t.tsv").write_text("".join(f"{name}\t{text}\n" for name, text in [COLUMNS, *rows]))
    assert read(tmp_path / "t.tsv") == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("text", ["a\tb", "two\nlines", '"Heroes"', 'a 12" disc', 'x\n7\t"y"'])
def test_a_tsv_that_pandas_quoted_is_unquoted(tmp_path, quoting, text):
    rows = [("1", "plain"), ("2", text), ("3", "more")]
    pd.DataFrame(rows, columns=COLUMNS).to_csv(tmp_path / "t.tsv", sep="\t", index=False, quoting=quoting)
    assert read(tmp_path / "t.tsv") == rows


def test_excel_quotes_the_cells_with_commas(tmp_path):
    (tmp_path / "t.tsv").write_text('ItemId\tItem Text\n1\t"a, b"\n2\tc\n3\t"d, e"\n')
    assert read(tmp_path / "t.tsv") == [("1", "a, b"), ("2", "c"), ("3", "d, e")]


@pytest.mark.parametrize("cell", ['"Prices:\npears\t3"', '"Well, yes"'])
def test_a_tsv_that_reads_both_ways_is_refused(tmp_path, cell):
    (tmp_path / "t.tsv").write_text(f"ItemId\tItem Text\n1\tplain\n2\t{cell}\n")
    with pytest.raises(UserError, match="line 3: the quotation marks"):
        read(tmp_path / "t.tsv")


def test_string_ids_stay_as_given_and_numbers_are_whole(tmp_path):
    given = ["7.0", "7", "7,00", " 7", "e\u0301", "\u00e9"]
    frame = pd.DataFrame({"name": given, "number": [float(number) for number in range(6)]})
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    tables = [read_table(tmp_path / name, list(frame)) for name in ("t.parquet", "t.jsonl")]
    for table in (*tables, table_of(frame, tmp_path, list(frame))):
        assert table.ids("name", unique=True).tolist() == given
        assert table.ids("number").tolist() == list("012345")


def test_a_csvs_distinct_ids_stay_distinct(tmp_path):
    (tmp_path / "t.csv").write_text("id\n4\n4.0\n4.00\n5.0\n")
    assert read_table(tmp_path / "t.csv", ["id"]).ids("id", unique=True).tolist() == ["4", "4.0", "4.00", "5"]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_tables_are_read_whole_or_refused(tmp_path, monkeypatch, suffix):
    frame, path = pd.DataFrame(EXPECTED, columns=COLUMNS), tmp_path / f"t.csv.{suffix}"
    frame.to_csv(path)
    frame.to_json(f"t.jsonl.{suffix}", orient="records", lines=True)
    assert read(path) == read(tmp_path / f"t.jsonl.{suffix}") == EXPECTED
    with monkeypatch.context() as patch, pytest.raises(UserError, match="larger than the limit"):
        patch.setattr(compressed, "MAX_TEXT_FILE_BYTES", 20)
        read(path)
    path.write_bytes(path.read_bytes()[:-15])
    with pytest.raises(UserError, match="couldn't be decompressed"):
        read(path)
