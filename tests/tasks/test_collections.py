"""Test collections in the files that TREC and MS MARCO publish."""

import gzip
from pathlib import Path

import pytest

from rankstack import UserError
from tests.support.building import task

DOCUMENTS = """<DOC>
<DOCNO> FT-1 </DOCNO>
<DOCID>77</DOCID>
<HEADLINE><P>Owls &amp; elks</P></HEADLINE>
<TEXT>
<!-- a note --><F P=105>R&D</F> shows a<b and c>d
</TEXT>
</DOC>
<doc><docno>007</docno>eels
swim</doc>
"""
TOPICS = """<top>
<num> Number: 051
<title> Topic: Owls

<desc> Description:
Where do owls live?
<narr> Narrative: Any nest.
</top>
<top><num>2</num><title>
EELS
</title></top>
"""
TREC = {"doc-text.trec": DOCUMENTS, "query-text.trec": TOPICS, "qrels": "51 0 FT-1 2\n51 0 gone 1\n2 0 007 1\n"}
MS_MARCO = {
    "collection.tsv": '0\t"Owl" is a bird, text, id\n1\t12" eels\n',
    "queries.train.tsv": "10\towl\n11\telk\n",
    "queries.dev.small.tsv": "20\teel\n",
    "qrels.train.tsv": "10\t0\t0\t1\n",
    "qrels.dev.small.tsv": "never read",
}


def folder(files):
    for name, text in files.items():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return Path("data")


def rows(table, *columns):
    return sorted(table[["id", *columns]].itertuples(index=False, name=None))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_trec_collection_is_read_as_it_is_and_its_qrels_only_on_request(suffix, capsys):
    path = folder({name + suffix: text.replace("\n", "\r\n") for name, text in TREC.items()})
    data = task("retrieval", query_fields=["description", "narrative"]).read_test(path)
    assert rows(data.items, "title", "text") == [
        ("007", "", "eels swim"),
        ("FT-1", "Owls & elks", "R&D shows a<b and c>d"),
    ]
    assert rows(data.queries, "text", "description", "narrative") == [
        ("2", "EELS", "", ""),
        ("51", "Owls", "Where do owls live?", "Any nest."),
    ]
    assert task("retrieval").read_train(path).labels.empty
    assert f"left for `rankstack evaluate`: qrels{suffix}" in capsys.readouterr().err
    learning = task("retrieval", labels_file=f"qrels{suffix}")
    assert sorted(learning.read_train(path).labels["relevance"]) == [1, 2]
    assert "left out 1 labels" in capsys.readouterr().err
    assert not learning.has_test(path)


def test_documents_may_fill_a_folder_and_one_of_several_topic_files_is_named():
    first, second = DOCUMENTS.split("<doc>")
    path = folder({"docs/a/1": first, "docs/2.gz": f"<doc>{second}", "topics.51": TOPICS, "test.301": TOPICS})
    with pytest.raises(UserError, match=r"Name one as task\.queries_file"):
        task("retrieval").read_test(path)
    assert rows(task("retrieval", queries_file="test.301").read_test(path).items) == [("007",), ("FT-1",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DOCUMENTS[:-10], "line 9: this <doc> is never closed"),
        (DOCUMENTS.replace("</DOC>", ""), "line 1: this <doc> is never closed"),
        (DOCUMENTS.replace("<doc>", ""), "line 9: this lies outside any <doc>"),
        (DOCUMENTS + "\nstray", "line 12: this lies outside any <doc>"),
        (DOCUMENTS.replace("007", ""), "line 9: this <doc> has no <docno>"),
        (DOCUMENTS.replace("007", "FT-1"), "row 9: id 'FT-1' appears twice"),
    ],
)
def test_broken_sgml_names_its_line(text, message):
    with pytest.raises(UserError, match=message):
        task("retrieval").read_test(folder(TREC | {"doc-text.trec": text}))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_ms_marcos_files_are_read_by_split(suffix):
    path, plugin = (
        folder({name + suffix: text for name, text in MS_MARCO.items()}),
        task("retrieval", test_split="dev.small"),
    )
    train = plugin.read_train(path)
    assert rows(train.items, "text") == [("0", '"Owl" is a bird, text, id'), ("1", '12" eels')]
    assert rows(train.labelled().queries, "text") == [("10", "owl")]
    assert rows(plugin.read_test(path).queries, "text") == [("20", "eel")]
    with pytest.raises(UserError, match=r"Set task\.test_split to one of: dev\.small, train"):
        task("retrieval").read_test(path)


def test_files_under_other_names_are_named_in_settings():
    path = folder({"msmarco-docs.tsv": "D1\thttp://a.example\tOwls\tThey hoot.\n", "test2019-queries.tsv": "5\towl\n"})
    plugin = task("retrieval", items_file="msmarco-docs.tsv", test_file="test2019-queries.tsv")
    assert rows(plugin.read_train(path).items, "title", "text") == [("D1", "Owls", "They hoot.")]
    assert rows(plugin.read_test(path).queries, "text") == [("5", "owl")]
    with pytest.raises(UserError, match=r"task\.items_file: .*docs\.tsv doesn't exist"):
        task("retrieval", items_file="docs.tsv", test_file="test2019-queries.tsv").read_train(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pid\tpassage\n0\towl\n", "no column is called id"),
        ("col1\tcol2\n0\towl, elk\n", "no column is called id"),
        ("0\towl\n1\telk\textra\n", "row 2: 3 cells"),
        ("0\towl\n0\telk\n", "row 2: id '0' appears twice"),
    ],
)
def test_an_unknown_header_is_not_taken_for_a_row(text, message):
    with pytest.raises(UserError, match=message):
        task("retrieval").read_train(folder(MS_MARCO | {"collection.tsv": text}))


@pytest.mark.parametrize(
    ("setting", "message"), [({"train_split": "dev"}, "has no dev split"), ({"labels_file": "old"}, "doesn't exist")]
)
def test_labels_that_a_setting_names_are_needed_only_to_train(setting, message):
    path = folder({"queries.tsv": "1\towl\n", "collection.tsv": "1\towl\n"})
    assert rows(task("retrieval", **setting).read_test(path).queries) == [("1",)]
    with pytest.raises(UserError, match=message):
        task("retrieval", **setting).read_train(path)


def test_a_labels_table_with_no_rows_is_no_labels():
    path = folder({"queries.tsv": "1\towl\n", "collection.tsv": "1\towl\n", "labels.csv": "query_id,item_id\n"})
    assert task("retrieval").read_train(path).labels.empty
    assert task("retrieval").has_test(path)
