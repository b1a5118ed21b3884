"""A catalogue's vectors, kept by each item's content so that only new or changed items are encoded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet

FILE = "item_vectors.safetensors"

Encoded = tuple[Array, Array]  # some items' names, and their vectors


class ItemVectors:
    def __init__(self, embed: Callable[[RankingSet], Tensor], device: torch.device, folder: Path | None) -> None:
        self.embed = embed
        self.names, self.vectors = torch.empty(0, dtype=torch.long), torch.empty(0)
        if folder and (folder / FILE).is_file():
            saved = load_file(folder / FILE)
            self.names, self.vectors = saved["names"], saved["vectors"].to(device)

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
            folder.mkdir(parents=True, exist_ok=True)
            save_file({"names": self.names, "vectors": self.vectors.cpu()}, folder / FILE)


def _names(data: RankingSet) -> Array:
    content = data.items[["id", *sorted(data.fields("item"))]]
    return np.asarray(pd.util.hash_pandas_object(content, index=False, categorize=False)).astype(np.int64)
