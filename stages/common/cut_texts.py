"""Tells the user what share of the texts a stage reads only in part."""

import math
from collections.abc import Mapping

import numpy as np

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.input_format import InputFormat
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, RankingSet, Side
from rankstack.core.progress import say
from rankstack.core.templates import Template
from rankstack.heads.base import TextHeadConfig
from rankstack.heads.passages import PassagesConfig

SAMPLE_SIZE = 500
PLURALS = {"query": "queries", "item": "items"}


def mention_cut_texts(name: str, data: RankingSet, config: TextHeadConfig, checkpoint: Checkpoint) -> None:
    """For the stage of this `name`. An item that fits in its passages doesn't count as cut."""
    if isinstance(config, PassagesConfig):
        formats, passages = config.formats(checkpoint), config.passages
    else:
        formats, passages = dict.fromkeys(SIDES, InputFormat.plain(Tokenizer(checkpoint))), None
    shares = _cut_shares(data, config, formats, passages or 1)
    if cut := [f"{max(share, 0.01):.0%} of the {PLURALS[side]}" for side, share in shares.items() if share]:
        advice = f" To read more of each item, raise stages.{name}.passages." if passages and shares.get("item") else ""
        say(f"{name}: about {' and '.join(cut)} are cut to a template's budget or the model's limit.{advice}")


def _cut_shares(
    data: RankingSet, config: TextHeadConfig, formats: Mapping[Side, InputFormat], passages: int
) -> dict[Side, float]:
    """Of a sample. A side is left out if it reads text that a stage has yet to write."""
    if not len(data.queries):
        return {}
    # Items evenly spaced, each with a query of its own pool, since its template may read that too.
    pools = data.queries["pool"].to_numpy()
    items = _spaced(np.flatnonzero(data.items["pool"].isin(pools)))
    first, end = (pools.searchsorted(data.items["pool"].to_numpy()[items], side) for side in ("left", "right"))
    partners = data.queries.index[np.random.default_rng(0).integers(first, end)]
    templates = {side: Template(getattr(config, side), side) for side in SIDES}
    fields = {"query": {*data.queries}, "item": {*data.queries, *data.items}}
    is_known = {side: all(slot.field in fields[side] for slot in each.slots) for side, each in templates.items()}

    shares: dict[Side, float] = {}
    if is_known["query"]:
        queries = templates["query"].drafts(data, _spaced(data.queries.index.to_numpy()))
        shares["query"] = float(formats["query"].are_cut(queries).mean())
    if is_known["item"] and (is_known["query"] or not formats["item"].is_paired):
        before = [templates["query"].drafts(data, partners)] if formats["item"].is_paired else []
        drafts = templates["item"].drafts(data, partners, data.items.index[items])
        shares["item"] = float(formats["item"].are_cut(*before, drafts, most=passages).mean())
    return shares


def _spaced(values: Array) -> Array:
    return values[:: math.ceil(len(values) / SAMPLE_SIZE)]
