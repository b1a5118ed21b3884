"""A catalogue's vectors, kept by each item's content so that only new or changed items are encoded."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rankstack.core.data import RankingSet

FILE = "item_vectors.safetensors"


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
        content = data.items[["id", *sorted(data.fields("item"))]]
        names = pd.util.hash_pandas_object(content, index=False, categorize=False).to_numpy().astype(np.int64)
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

    def save(self, folder: Path) -> None:
        if len(self.names):
            folder.mkdir(parents=True, exist_ok=True)
            save_file({"names": self.names, "vectors": self.vectors.cpu()}, folder / FILE)
