"""Searches with a learned sparse model, such as SPLADE, which sentence-transformers runs."""

from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from scipy import sparse
from scipy.sparse.linalg import norm

from rankstack.backbones.checkpoint import Checkpoint, loading
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.sbert_config import SbertConfig, require_sbert_6
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.data import RankingSet, Side, table_digest
from rankstack.core.errors import UserError
from rankstack.core.files import replacing
from rankstack.core.progress import progress
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.base import TextHeadConfig
from rankstack.stages.base import Model, RecallConfig, Stage, Templates
from rankstack.stages.common.cut_texts import mention_cut_texts
from rankstack.stages.common.search import PerCatalogue, search

TEXTS_AT_ONCE = 1024


class SparseConfig(TextHeadConfig, RecallConfig):
    max_terms: PositiveInt | None = None
    """Keep only this many of each vector's largest weights."""
    temperature: Annotated[PositiveFloat, Affects.OUTPUT] = 1.0
    """Of the softmax that turns scores into probabilities."""

    @model_validator(mode="after")
    def _runs_as_it_is(self) -> Self:
        if self.backbone.lora or self.backbone.quantize or self.backbone.engine != "transformers":
            raise ValueError("a sparse model runs as it is, so its backbone takes no lora, quantize or engine.")
        return self


class Sparse(Stage[SparseConfig]):
    Config = SparseConfig

    def templates(self) -> Templates:
        return self.config.templates()

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        mention_cut_texts(self.name, data, self.config, Checkpoint(self.config.backbone))

    def check_environment(self) -> None:
        super().check_environment()
        _check_is_sparse(Checkpoint(self.config.backbone))

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return SparseModel(self.config, folder, runtime)


class SparseModel(Model):
    def __init__(self, config: SparseConfig, folder: Path, runtime: Runtime) -> None:
        self.config, self.folder, self.runtime = config, folder, runtime
        self.tokenizer = Tokenizer(Checkpoint(config.backbone))  # for the templates' budgets
        self.encoder = _load_encoder(config, runtime)
        self.index = PerCatalogue(self._index)

    def __call__(self, shard: Shard) -> Scores:
        data = shard.data
        queries, items = self._encode(data, "query"), self.index(data)

        def similarity(rows: slice, columns: slice) -> torch.Tensor:
            return torch.from_numpy((items[columns] @ queries[rows].T).T.toarray(order="C"))  # [queries, items]

        return search(data, similarity, self.config.temperature, self.config.listed(data))

    def prepare(self, data: RankingSet) -> None:
        self.index(data)

    def save_catalogue_work(self, data: RankingSet, folder: Path) -> None:
        if data.shared:
            with replacing(folder / _index_file(data)) as temporary, temporary.open("wb") as file:
                sparse.save_npz(file, self.index(data))

    def close(self) -> None:
        self.encoder.to("meta")

    def _index(self, data: RankingSet) -> sparse.csr_array:
        if data.shared and (saved := self.folder / _index_file(data)).is_file():
            index = sparse.csr_array(sparse.load_npz(saved))
            index.check_format(full_check=True)  # its products trust the indices
            return index
        return self._encode(data, "item")

    def _encode(self, data: RankingSet, side: Side) -> sparse.csr_array:
        """[rows, vocabulary]."""
        template, keys = Template(getattr(self.config, side), side), data.table(side).index
        encode = self.encoder.encode_query if side == "query" else self.encoder.encode_document
        batch_size = max(self.runtime.batch_tokens // (self.encoder.max_seq_length or self.tokenizer.limit), 1)
        blocks = []
        with progress("encoding", len(keys), "texts") as bar:
            for start in range(0, len(keys), TEXTS_AT_ONCE):
                drafts = template.own_drafts(data, keys[start : start + TEXTS_AT_ONCE])
                texts = [text for (text,) in self.tokenizer.render(list(zip(drafts)))]
                vectors = encode(texts, batch_size=batch_size, show_progress_bar=False, save_to_cpu=True).coalesce()
                weights, places = vectors.values().float().numpy(), tuple(vectors.indices().int().numpy())
                blocks.append(sparse.csr_array((weights, places), tuple(vectors.shape)))
                bar.update(len(texts))
        matrix = sparse.vstack(blocks, format="csr")
        if self.encoder.similarity_fn_name == "cosine":
            matrix.data /= norm(matrix, axis=1).repeat(np.diff(matrix.indptr))
        return matrix


def _check_is_sparse(checkpoint: Checkpoint) -> None:
    """To any other model, sentence-transformers would add a layer that starts at random."""
    require_sbert_6("a sparse model")
    saved = SbertConfig.saved(checkpoint)
    predicts_words = any(name.endswith("ForMaskedLM") for name in checkpoint.architecture.architectures or ())
    if not (saved.model_type == "SparseEncoder" if saved.entries else predicts_words):
        raise UserError(f"'{checkpoint.config.model}' is neither a SparseEncoder nor a masked language model.")
    if (similarity := saved.model.get("similarity_fn_name") or "dot") not in ("dot", "cosine"):
        raise saved.unsupported(f"the similarity_fn_name {similarity}")


def _load_encoder(config: SparseConfig, runtime: Runtime) -> Any:
    from sentence_transformers import SparseEncoder

    _check_is_sparse(Checkpoint(backbone := config.backbone))
    with loading(backbone.model):
        encoder = SparseEncoder(
            backbone.model,
            revision=backbone.revision,
            trust_remote_code=backbone.trust_remote_code,
            device=str(runtime.torch_device()),
            # A config could name an attention kernel to fetch and run.
            model_kwargs={"dtype": runtime.dtype, "attn_implementation": None},
            max_active_dims=config.max_terms,
        )
    if backbone.max_tokens:
        encoder.max_seq_length = backbone.max_tokens
    return encoder


def _index_file(data: RankingSet) -> str:
    """Named by the catalogue's content, so that it serves no other."""
    return f"index-{table_digest(data.items[['id', *sorted(data.fields('item'))]])}.npz"
