"""A catalogue's vectors, kept by each item's content so that only new or changed items are encoded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet
from rankstack.core.files import digest, replacing
from rankstack.core.settings import Affects, Settings

FILE = "item_vectors.safetensors"

Encoded = tuple[Array, Array]  # some items' names, and their vectors


class ItemVectors:
    def __init__(
        self, embed: Callable[[RankingSet], Tensor], device: torch.device, folder: Path | None, config: Settings
    ) -> None:
        """Saved vectors serve only under the `config` that made them, since a model's folder may start another."""
        self.embed, self.made_by = embed, {"settings": digest(config.affecting(Affects.OUTPUT))}
        self.names, self.vectors = torch.empty(0, dtype=torch.long), torch.empty(0)
        if folder and (folder / FILE).is_file():
            with safe_open(folder / FILE, "pt") as saved:
                if saved.metadata() in (self.made_by, None):  # older bundles don't say
                    self.names, self.vectors = saved.get_tensor("names"), saved.get_tensor("vectors").to(device)

    def __call__(self, data: RankingSet) -> Tensor:
        if data.ordered or not data.shared:  # an item's text may hold its neighbours', or it never comes again
            return self.embed(data)
        names = _names(data)
        rows = torch.from_numpy(pd.Index(self.names.numpy()).get_indexer(names))
        if (new := rows < 0).all():
            vectors = self.embed(data)
        else:
            vectors = self.vectors[rows]
            if new.any():
                vectors[new] = self.embed(replace(data, items=data.items[new.numpy()]))
        if len(names) >= len(self.names):  # a few passing items don't push out the catalogue
            self.names, self.vectors = torch.from_numpy(names), vectors
        return vectors

    def encode_new(self, data: RankingSet) -> Encoded | None:
        """The items that it doesn't know, for `add` here and in other processes."""
        names = _names(data)
        if not (new := ~np.isin(names, self.names.numpy())).any():
            return None
        return names[new], self.embed(replace(data, items=data.items[new])).cpu().numpy()

    def add(self, shares: Sequence[Encoded], device: torch.device) -> None:
        names, vectors = (torch.from_numpy(np.concatenate(each)) for each in zip(*shares, strict=True))
        self.names = torch.cat([self.names, names])
        self.vectors = torch.cat([self.vectors.to(device, vectors.dtype), vectors.to(device)])

    def save(self, folder: Path) -> None:
        if len(self.names):
            with replacing(folder / FILE) as temporary:
                save_file({"names": self.names, "vectors": self.vectors.cpu().contiguous()}, temporary, self.made_by)


def _names(data: RankingSet) -> Array:
    content = data.items[["id", *sorted(data.fields("item"))]]
    return np.asarray(pd.util.hash_pandas_object(content, index=False, categorize=False)).astype(np.int64)
