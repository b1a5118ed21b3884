"""`MultiVectorEncoder`: a vector for each token, as sentence-transformers' class of that name computes them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rankstack.backbones.batching import pad
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.devices import to_device
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.input_format import InputFormat
from rankstack.backbones.multi_vector_config import TOKENS, projection, read_multi_vector
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.sbert_config import PROMPT_NAMES
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, Side
from rankstack.core.errors import UserError
from rankstack.core.templates import Draft, Piece

FLOATS_AT_ONCE = 2**25  # of the vectors that MaxSim gathers, and their products


class Text(NamedTuple):
    tokens: Tokens
    attended: int  # how many of the first tokens the others see
    scored: Array  # the places of those that get a vector


class TokenVectors(NamedTuple):
    vectors: Tensor  # [all texts' tokens + 1, dimensions]. The last is 0
    starts: Array  # [texts]
    sizes: Array

    def padded(self, texts: Array, repeats_last: bool) -> Tensor:
        """[texts, tokens, dimensions]. Padding is 0, or else the last token again, which changes no maximum."""
        sizes = self.sizes[texts, None]
        places = np.arange(max(sizes.max(), 1))[None]
        places = np.minimum(places, sizes - 1) if repeats_last else places
        rows = np.where((places >= 0) & (places < sizes), self.starts[texts, None] + places, len(self.vectors) - 1)
        return nn.functional.embedding(to_device(rows, self.vectors.device), self.vectors)

    def maxsim(self, queries: Array, documents: Array) -> Tensor:
        """For each pair of texts, the sum over the query's tokens of their best products with the document's."""
        query_size, document_size = (int(self.sizes[texts].max()) + 1 for texts in (queries, documents))
        floats_a_pair = (query_size + document_size) * self.vectors.shape[1] + query_size * document_size
        step = max(FLOATS_AT_ONCE // floats_a_pair, 1)
        scores = []
        for start in range(0, len(queries), step):
            query = self.padded(queries[start : start + step], repeats_last=False)
            document = self.padded(documents[start : start + step], repeats_last=True)
            products = query @ document.mT  # [pairs, query tokens, document tokens]
            scores.append(products.max(2).values.sum(1))
        return torch.cat(scores)


class MultiVectorEncoder(nn.Module):
    """It has no transformer until `load`."""

    def __init__(self, checkpoint: Checkpoint, dimensions: int | None = None) -> None:
        super().__init__()
        checkpoint.check_body()
        check_engine(checkpoint, "token_states")
        self.config, modules, prefixes = read_multi_vector(checkpoint)
        if self.config.message_format:
            raise self.config.unsupported("a chat template for a multi-vector model")
        self.similarity = self.config.model.get("similarity_fn_name") or "maxsim"
        if self.similarity not in ("maxsim", "meanmaxsim"):
            raise self.config.unsupported(f"the similarity_fn_name {self.similarity}")
        self.dimensions: int | None = self.config.model.get("truncate_dim")

        widths = [module.out_features for module in modules if hasattr(module, "out_features")]
        if dimensions and widths and widths[-1] != dimensions:
            raise UserError(f"'{checkpoint.config.model}' has {widths[-1]} dimensions already, not {dimensions}.")
        new = [projection(checkpoint.text_architecture.hidden_size, dimensions)] if dimensions and not widths else []
        self.layers, self.has_new_projection = nn.ModuleList(new + modules), bool(new)
        self._masks = [module for module in modules if hasattr(module, "skiplist_words")]

        self.tokenizer = Tokenizer(checkpoint)
        self.tokenizer.follow(self.config.transformer)
        self.tokenizer.register_markers(prefixes)
        self._prompts = {side: self.tokenizer.split_marker(self.config.prompt(side)) for side in SIDES}
        self._skipped = {side: self._skipped_ids(side) for side in SIDES}
        self.expansion = self._expansion(checkpoint)
        self.formats = {
            side: InputFormat(self.tokenizer, partial(self._tokenise, side), self._limit(side, checkpoint))
            for side in SIDES
        }
        self.tokenizer.limit = max(each.limit for each in self.formats.values())
        self.checkpoint = replace(checkpoint, reads_padding=bool(self.expansion and not self.expansion.get("attend")))

    def load(self, runtime: Runtime, trainable: bool) -> None:
        self.to(runtime.torch_device())
        self.backbone = load_engine(self.checkpoint, self.tokenizer, "token_states", runtime, trainable)

    def text(self, tokens: Tokens, side: Side) -> Text:
        """A short query is filled up with expansion tokens. They are scored, though others may not see them."""
        ids, attended = tokens.ids, len(tokens.ids)
        if side == "query" and self.expansion:
            ids = ids + [self._expansion_id] * (self.expansion["length"] - len(ids))
            attended = len(ids) if self.expansion.get("attend") else attended
        skipped = self._skipped[side]
        return Text(Tokens(ids), attended, np.flatnonzero([token not in skipped for token in ids]))

    def forward(self, texts: Sequence[Text]) -> TokenVectors:
        """Queries and items may come together."""
        backbone = self.backbone

        def forward(group: Array) -> Tensor:
            batch = [texts[row] for row in group]
            inputs = backbone.inputs([text.tokens for text in batch])
            if self.checkpoint.reads_padding:
                masks = [np.arange(len(text.tokens.ids)) < text.attended for text in batch]
                inputs["attention_mask"] = pad(masks, 0, backbone.device)
            with backbone.runtime.autocast():
                states = backbone.model(**inputs).last_hidden_state  # [batch, tokens, width]
            scored = np.concatenate([line * states.shape[1] + text.scored for line, text in enumerate(batch)])
            states = states.flatten(0, 1).index_select(0, to_device(scored, states.device))
            return self._project(states.float().to(backbone.device))  # [scored tokens, dimensions]

        groups, results = backbone.in_micro_batches([len(text.tokens.ids) for text in texts], forward)
        order, sizes = np.concatenate(groups), np.array([len(text.scored) for text in texts])
        starts = (np.cumsum(sizes[order]) - sizes[order])[np.argsort(order)]
        return TokenVectors(torch.cat([*results, results[0].new_zeros(1, results[0].shape[1])]), starts, sizes)

    def scores(self, texts: Sequence[Text], queries: Array, documents: Array) -> Tensor:
        """The checkpoint's similarity of each pair of these texts, which are each encoded once: [pairs]."""
        encoded: TokenVectors = self(texts)
        scores = encoded.maxsim(queries, documents)
        if self.similarity == "meanmaxsim":
            return scores / to_device(encoded.sizes[queries].clip(1), scores.device)
        return scores

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)
        transformer = self.config.transformer | {
            "max_seq_length": self.tokenizer.limit,
            "query_length": self.formats["query"].limit,
            "document_length": self.formats["item"].limit,
            "query_expansion": self.expansion,
        }
        model = {
            "model_type": "MultiVectorEncoder",
            "prompts": {PROMPT_NAMES[side][0]: self.config.prompt(side) for side in SIDES},
            "similarity_fn_name": self.similarity,
            "truncate_dim": self.dimensions,
        }
        replace(self.config, transformer=transformer, model=model).write(folder, list(self.layers))

    def _tokenise(self, side: Side, drafts: Sequence[Draft]) -> list[Tokens]:
        marker, prompt = self._prompts[side]
        limit = self.formats[side].limit - len(marker)
        sequences = self.tokenizer.encode([[Piece(prompt), *draft] for draft in drafts], limit=limit)
        place = self.tokenizer.opening_length
        return [Tokens([*each.ids[:place], *marker, *each.ids[place:]]) for each in sequences]

    def _project(self, states: Tensor) -> Tensor:
        features = {TOKENS: states}
        for layer in self.layers:  # without token ids, the mask among them does nothing
            features = layer(features)
        vectors = features[TOKENS]
        return nn.functional.normalize(vectors[:, : self.dimensions]) if self.dimensions else vectors

    def _skipped_ids(self, side: Side) -> set[int]:
        task = PROMPT_NAMES[side][0]
        words = [word for mask in self._masks if task in mask.skiplist_tasks for word in mask.skiplist_words]
        ids = map(self.tokenizer.token_id, words)
        return {token for token in ids if token is not None}

    def _expansion(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        expansion: dict[str, Any] | None = self.config.transformer.get("query_expansion")
        if not expansion:
            return None
        pretrained = self.tokenizer.pretrained
        token = expansion.get("token") or pretrained.mask_token or pretrained.eos_token
        if expansion.get("strategy") not in ("fixed", "min") or not expansion.get("length"):
            raise self.config.unsupported(f"the query_expansion {expansion}")
        if (token_id := self.tokenizer.token_id(token or "")) is None:
            raise self.config.unsupported("query_expansion with no token to fill in")
        self._expansion_id: int = token_id
        if pretrained.padding_side == "left" or not self._masks:
            raise self.config.unsupported("query_expansion with left padding, or with no MultiVectorMask")
        if not (most := checkpoint.config.max_tokens):
            return expansion
        return expansion | {"strategy": "min", "length": min(expansion["length"], most)}

    def _limit(self, side: Side, checkpoint: Checkpoint) -> int:
        if checkpoint.config.max_tokens:
            return checkpoint.config.max_tokens
        limit = self.config.max_tokens(side) or self.tokenizer.limit
        if side == "query" and self.expansion and self.expansion["strategy"] == "fixed":
            limit = self.expansion["length"]
        return min(limit, checkpoint.position_limit or limit)
