"""Training rows and item text from files outside the task's own data."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import Field, model_validator

from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError, unknown
from rankstack.core.files import digest
from rankstack.core.progress import say
from rankstack.core.settings import Settings
from rankstack.core.tables import Table, read_table
from rankstack.core.task import Task


class ExternalSet(Settings):
    path: Path
    """A CSV, Parquet or JSON Lines file with a labelled query a row. Without `columns`, a folder like `data`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The column for each query field. Fields that it leaves out are empty."""
    item: str | None = None
    """The column with the id of the right item."""
    item_columns: dict[str, str] = Field(default_factory=dict)
    """The column for each item field, where the set brings items of its own. They are never submitted."""
    source: str | None = None
    """The column with the ids of the real queries, or sibling groups, that a row was made from. The row
    then leaves the folds that validate those."""
    strip: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    """For a query field, a regular expression to remove."""
    distinct: list[str] = Field(default_factory=list)
    """Drop a row if two of these query fields are equal."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.columns and not (self.item or self.item_columns):
            raise ValueError("say what each row's positive is, with item or item_columns.")
        if not self.columns and (self.item or self.item_columns or self.source):
            raise ValueError("item, item_columns and source need columns. A folder is read just as the task's data is.")
        if unmapped := {*self.strip, *self.distinct} - self.columns.keys():
            raise ValueError(f"strip and distinct name fields from columns, which lacks {min(unmapped)}.")
        return self


class ItemText(Settings):
    path: Path
    id: str
    """The column with the item's id."""
    column: str
    """The column with the text. An item that the file lacks keeps what it had, if anything."""


def read_set(name: str, config: ExternalSet, folder: Path, task: Task[Any], train: RankingSet) -> RankingSet:
    """`train` is the task's own data, whose ids and fields the set refers to."""
    path = folder / config.path.expanduser()
    if not config.columns:
        return task.read_train(path).labelled()
    if not train.shared:
        raise UserError("columns needs a task with one catalogue. Give a folder in the task's own layout instead.")
    _check_fields(train, "query", config.columns)
    _check_fields(train, "item", config.item_columns)
    columns = [*config.columns.values(), *config.item_columns.values(), *filter(None, [config.item, config.source])]
    table = read_table(path, list(dict.fromkeys(columns)))

    rows = pd.DataFrame({field: table.rows[column] for field, column in config.columns.items()})
    for field, pattern in config.strip.items():
        rows[field] = [pattern.sub("", text) for text in rows[field]]
    rows = rows.apply(task.clean)
    rows["item"], own_items = _answers(name, config, table, train)
    if config.source:
        rows["sources"] = table.ids(config.source, optional=True, among=_as_they_are(train.queries["id"]))

    unlabelled = rows["item"] == ""
    repeated = (rows[config.distinct].nunique(axis=1) < len(config.distinct)) & ~unlabelled
    if unlabelled.any() or repeated.any():
        say(f"{name}: left out {unlabelled.sum()} rows with no label and {repeated.sum()} with equal fields")
    return as_training_set(name, rows[~unlabelled & ~repeated], train, own_items)


def as_training_set(
    name: str, rows: pd.DataFrame, train: RankingSet, own_items: pd.DataFrame | None = None
) -> RankingSet:
    """From rows of query fields and an `item` id, over the training catalogue and any items of their own."""
    if rows.empty:
        raise UserError(f"{name} has no labelled rows to train on.")
    ids = [f"{name}:{row}" for row in rows.index]
    queries = rows.drop(columns="item").assign(id=ids)
    queries = queries.assign(**{field: "" for field in train.fields("query") if field not in queries})
    items = pd.concat([train.items[["id", *train.fields("item")]], own_items])
    return RankingSet.build(queries, items, pd.DataFrame({"query": ids, "item": rows["item"].to_numpy()}))


def read_item_text(config: ItemText, folder: Path, items: pd.Series) -> pd.Series:
    table = read_table(folder / config.path.expanduser(), [config.id, config.column])
    return table.rows[config.column].str.strip().set_axis(table.ids(config.id, unique=True, among=_as_they_are(items)))


def with_item_text(data: RankingSet, texts: dict[str, pd.Series], keep_given: bool = False) -> RankingSet:
    """With `keep_given`, the texts fill in only where the items have none of their own."""
    columns = {}
    for field, text in texts.items():
        filed, given = data.items["id"].map(text), data.items.get(field, pd.Series("", data.items.index))
        first, second = (given.mask(given == ""), filed) if keep_given else (filed, given)
        columns[field] = first.astype(object).where(first.notna(), second).fillna("").astype(str)
    return replace(data, items=data.items.assign(**columns)) if columns else data


def _answers(name: str, config: ExternalSet, table: Table, train: RankingSet) -> tuple[pd.Series, pd.DataFrame | None]:
    """Each row's item id, and the items that the catalogue lacks."""
    ids = pd.Series("", table.rows.index)
    if config.item:
        ids = table.ids(config.item, optional=True, among=_as_they_are(train.items["id"]))
    known = ids.isin(train.items["id"])
    if not config.item_columns:
        table.refuse(~known & (ids != ""), config.item or "", "is not in the catalogue. Map its text in item_columns.")
        return ids, None
    texts = pd.DataFrame({field: table.rows[column].str.strip() for field, column in config.item_columns.items()})
    own = ~known & (texts != "").any(axis=1)
    texts["id"] = [f"{name}:{digest(*row)}" for row in texts.itertuples(index=False)]  # equal text, one item
    return ids.where(known, texts["id"].where(own, "")), texts[own].drop_duplicates("id")


def _as_they_are(ids: pd.Series) -> dict[str, str]:
    """So that a CSV's 2.0 is the id `2.0` where there is one."""
    return dict(zip(ids, ids, strict=True))


def _check_fields(train: RankingSet, side: Side, mapping: dict[str, str]) -> None:
    if unknown_names := mapping.keys() - train.fields(side):
        raise unknown(f"{side} field", min(unknown_names), train.fields(side))
