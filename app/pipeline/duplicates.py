"""Finds the rows of an added set that repeat a training query, by their text alone. Ids and labels play no part."""

import unicodedata
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from rankstack.core.arrays import Array, chunks
from rankstack.core.data import SIDES, RankingSet, Side, stable_hash

# Lengths are in bytes of normalised text, so that a Chinese character counts as three letters.
SHORTEST_MATCH = 24
SHORTEST_JOINT_MATCH = 12  # where a row has several fields, and all agree
GENERIC_BEYOND = 3  # sibling groups that share a text
SHINGLE_BYTES = 8
NEAR_SHARE = 0.7  # of the longer text's shingles
SHINGLE_BUDGET = 8_000_000  # beyond this, a fixed sample of them is compared
ALIKE_POOL_SHARE = 0.5  # of the larger pool's texts
BOILERPLATE_BEYOND = 50  # pools that share a text


def find_duplicates(
    added: RankingSet, train: RankingSet, folds: Array, fields: Mapping[Side, list[str]]
) -> pd.DataFrame:
    """Pairs of query row numbers, `copy` and `original`, with an original from each fold that a copy repeats."""
    if not fields["query"] or added.queries.empty:
        return pd.DataFrame(columns=["copy", "original"])
    new, old = (_normalised(data.queries, fields["query"]) for data in (added, train))
    siblings = train.queries["siblings"].to_numpy()
    telling = [field for field in old if (new[field] != "").any() and _tells_apart(old[[field]], siblings)]
    found = []
    if train.shared:
        found.append(_equal(new, old, folds))
        for filled, rows in new.groupby([new[field] != "" for field in new]):  # a set may lack some fields
            own = list(new.columns[list(filled)])
            shortest = SHORTEST_JOINT_MATCH if len(own) > 1 else SHORTEST_MATCH
            pairs = _equal_in(own, shortest, rows, old, siblings, folds)
            if pairs["copy"].nunique() > len(rows) / 2:  # most repeat, so a short match is no coincidence either
                found.append(_equal(rows[own], old[own], folds))
            elif set(own) & set(telling):
                found.append(pairs)
        found.append(_equal_in(telling, SHORTEST_MATCH, new, old, siblings, folds))
    else:  # a short text, such as a heading, has another positive in another pool
        found.append(_equal_in_alike_pools(added, train, new, old, fields["item"]))
    if telling:
        found.append(_near(_joined(new[telling]), _joined(old[telling]), siblings))
    return pd.concat(found)[["copy", "original"]].astype(int).drop_duplicates().sort_values(["copy", "original"])


def _normalised(table: pd.DataFrame, fields: list[str]) -> pd.DataFrame:
    """Letters and digits only, in one case and one Unicode form. Indexed by row number."""
    columns = {}
    for field, texts in table.reindex(columns=fields).fillna("").astype(str).items():
        folded = pa.array(
            [unicodedata.normalize("NFKC", text).casefold() for text in texts.tolist()], pa.large_string()
        )
        columns[field] = pc.replace_substring_regex(folded, r"[^\pL\pN\pM]+", "").to_pylist()
    return pd.DataFrame(columns, index=range(len(table)), dtype=object)


def _joined(texts: pd.DataFrame) -> list[bytes]:
    return ["".join(row).encode() for row in texts.to_numpy()]


def _hashes(texts: pd.DataFrame) -> Array:
    return stable_hash(["|".join(row) for row in texts.to_numpy()])


def _spread(values: Array, siblings: Array) -> Array:
    """For each value, the number of sibling groups that have it."""
    return np.asarray(pd.Series(siblings).groupby(values).transform("nunique"))


def _tells_apart(texts: pd.DataFrame, siblings: Array) -> bool:
    """Whether these fields single out most queries that have them, as a question does and a topic doesn't."""
    filled = (texts != "").any(axis=1).to_numpy()
    return bool(filled.any() and (_spread(_hashes(texts), siblings)[filled] == 1).mean() >= 0.5)


def _equal(new: pd.DataFrame, old: pd.DataFrame, folds: Array) -> pd.DataFrame:
    new = new[(new != "").any(axis=1)]
    duplicates = pd.DataFrame({"copy": new.index, "text": _hashes(new)})
    originals = pd.DataFrame({"original": old.index, "text": _hashes(old), "fold": folds[old.index]})
    return duplicates.merge(originals.drop_duplicates(["text", "fold"]), on="text")


def _equal_in(
    fields: list[str], shortest: int, new: pd.DataFrame, old: pd.DataFrame, siblings: Array, folds: Array
) -> pd.DataFrame:
    """Rows that agree in only these fields, which counts if their text is neither short nor generic."""
    new, old = new[fields], old[fields]
    is_long = np.array([len(text) >= shortest for text in _joined(old)])
    is_rare = _spread(_hashes(old), siblings) <= GENERIC_BEYOND
    return _equal(new, old[is_long & is_rare & _tells_apart(old, siblings)], folds)


def _equal_in_alike_pools(
    added: RankingSet, train: RankingSet, new: pd.DataFrame, old: pd.DataFrame, item_fields: list[str]
) -> pd.DataFrame:
    def contents(data: RankingSet, queries: pd.DataFrame) -> pd.DataFrame:
        pools = np.concatenate([data.table(side)["pool"] for side in SIDES])
        texts = np.r_[_hashes(queries), _hashes(_normalised(data.items, item_fields))]
        return pd.DataFrame({"row": pools, "token": texts}).drop_duplicates()

    def wholes(tokens: pd.DataFrame, name: str) -> pd.DataFrame:
        return tokens.groupby("row")["token"].sum().rename_axis(name).reset_index()

    ours, theirs = contents(added, new), contents(train, old)
    each_apart = np.arange(theirs["row"].max() + 1)
    overlapping = _overlapping(ours, theirs, each_apart, BOILERPLATE_BEYOND, ALIKE_POOL_SHARE, fewest=2)
    identical = wholes(ours, "copy").merge(wholes(theirs, "original"), on="token")  # even if all is boilerplate
    pools = pd.concat([overlapping, identical[["copy", "original"]]]).drop_duplicates()
    pools = pools.set_axis(["new_pool", "old_pool"], axis=1)
    duplicates = pd.DataFrame({"copy": new.index, "new_pool": added.queries["pool"].to_numpy(), "text": _hashes(new)})
    originals = pd.DataFrame(
        {"original": old.index, "old_pool": train.queries["pool"].to_numpy(), "text": _hashes(old)}
    )
    return duplicates.merge(pools, on="new_pool").merge(originals, on=["old_pool", "text"])


def _near(new: list[bytes], old: list[bytes], siblings: Array) -> pd.DataFrame:
    """Texts that share most of their shingles. MinHash couldn't leave out those that many queries have."""
    step = 1 + sum(map(len, new + old)) // SHINGLE_BUDGET
    fewest = max(SHORTEST_MATCH // step, 4)
    return _overlapping(_shingles(new, step), _shingles(old, step), siblings, GENERIC_BEYOND, NEAR_SHARE, fewest)


def _shingles(texts: list[bytes], step: int) -> pd.DataFrame:
    """The hashes of each text's runs of bytes: one in `step`, chosen by their value."""
    sizes, tables = np.array(list(map(len, texts))), []
    for cut in chunks(sizes, SHINGLE_BUDGET):
        stream = b"".join(texts[cut]) + bytes(SHINGLE_BYTES)
        rows = np.repeat(np.arange(cut.start, cut.stop, dtype=np.int32), sizes[cut])
        tokens = pd.util.hash_array(np.ndarray(len(rows), "<u8", stream, strides=(1,)).copy())
        last_rows = np.r_[rows, np.full(SHINGLE_BYTES - 1, -1, np.int32)][SHINGLE_BYTES - 1 :]
        kept = (rows == last_rows) & (tokens % step == 0)
        tables.append(pd.DataFrame({"row": rows[kept], "token": tokens[kept]}))
    return pd.concat(tables)


def _overlapping(
    new: pd.DataFrame, old: pd.DataFrame, owners: Array, common_beyond: int, share: float, fewest: int
) -> pd.DataFrame:
    """Pairs of rows that share `fewest` tokens and `share` of each one's, apart from those that many owners have."""
    codes, tokens = pd.factorize(np.r_[new["token"], old["token"]])
    new_codes, old_codes = np.split(codes, [len(new)])

    def incidence(rows: Array, columns: Array) -> sparse.csr_array:
        shape = (rows.max(initial=0) + 1, len(tokens))
        return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape).astype(np.int32)

    new_rows, old_rows = new["row"].to_numpy(), old["row"].to_numpy()
    rare = incidence(owners[old_rows], old_codes).sum(axis=0) <= common_beyond
    ours = incidence(new_rows[rare[new_codes]], new_codes[rare[new_codes]])
    theirs = incidence(old_rows[rare[old_codes]], old_codes[rare[old_codes]])
    shared = (ours @ theirs.T).tocoo()
    larger = np.maximum(ours.sum(axis=1)[shared.row], theirs.sum(axis=1)[shared.col])
    close = shared.data >= np.maximum(share * larger, fewest)
    return pd.DataFrame({"copy": shared.row[close], "original": shared.col[close]})
