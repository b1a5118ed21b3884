"""`CrossEncoder`: one logit for a query and an item, as sentence-transformers' class of that name computes it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rankstack.backbones.chat import Chat, find_chat
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.sbert_config import SbertConfig
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.errors import UserError
from rankstack.core.templates import Draft, Piece

PAIR_ROLES = ("query", "document")
ORDER_KEEPING_ACTIVATIONS = {"Identity", "Sigmoid", "LogSigmoid", "Softmax", "Softplus", "Tanh"}
POSITIVE_LABELS = {"relevant", "entailment", "positive", "yes", "true", "match"}


def is_cross_encoder(checkpoint: Checkpoint, tokenizer: Tokenizer) -> bool:
    """Whether the checkpoint says how to score a pair, as against a language model that has to be asked."""
    if not checkpoint.is_causal or checkpoint.trained_labels or SbertConfig.read(checkpoint, "CrossEncoder").modules:
        return True
    return bool(find_chat(tokenizer.pretrained, PAIR_ROLES) and not find_chat(tokenizer.pretrained, ("user",)))


class CrossEncoder:
    """A classifier, or a language model that was trained to answer a pair. It has no weights until `load`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        prompt: str | None = None,
        answers: tuple[str, str] | None = None,
    ) -> None:
        self.checkpoint, self.tokenizer = checkpoint, tokenizer
        self.config = SbertConfig.read(checkpoint, "CrossEncoder")
        self.prompt = self.config.prompt() if prompt is None else prompt
        tokenizer.follow(self.config.transformer)
        self._check_activation()
        self.chat = self._chat()
        self.answer_ids = self._answer_ids(answers)  # none for a classifier
        # Of one answer it takes the logit itself, as of a class, where of two a difference will do.
        check_engine(checkpoint, "token_logits" if len(self.answer_ids) == 2 else "class_logits")

    def check_trained(self) -> None:
        """Refuse to score with a head that would start at random."""
        name, labels = self.checkpoint.config.model, self.checkpoint.trained_labels
        if not (self.answer_ids or labels in (1, 2)):
            cause = f"has {labels} labels, where a reranker has one or two" if labels else "is not a cross-encoder yet"
            raise UserError(f"'{name}' {cause}, so the stage has to train.")

    def load(self, runtime: Runtime, trainable: bool) -> None:
        checkpoint = self.checkpoint
        if self.answer_ids:
            self.backbone = load_engine(checkpoint, self.tokenizer, "token_logits", runtime, trainable)
            return
        labels = 2 if checkpoint.trained_labels == 2 else 1
        if checkpoint.architecture.num_labels != labels:  # setting it forgets the labels' names
            checkpoint.architecture.num_labels = labels
        # A decoder's classifier reads the last token that isn't padding by its config.
        if getattr(checkpoint.text_architecture, "pad_token_id", None) is None:
            checkpoint.text_architecture.pad_token_id = self.tokenizer.pad_id
        self.tokenizer.pad_id = checkpoint.text_architecture.pad_token_id
        self.backbone = load_engine(checkpoint, self.tokenizer, "class_logits", runtime, trainable)
        if self.backbone.untrained and not trainable:
            raise UserError(f"'{checkpoint.config.model}' is not a cross-encoder yet, so the stage has to train.")
        layers = [each for each in self.backbone.modules() if isinstance(each, nn.Linear)]
        [each for each in layers if each.out_features == labels][-1].register_forward_hook(_in_float32)

    def tokenise(self, queries: Sequence[Draft], items: Sequence[Draft]) -> list[Tokens]:
        if self.chat:
            return self.tokenizer.converse(self.chat, queries, items)
        return self.tokenizer.encode([[Piece(self.prompt), *query] for query in queries], items)

    def __call__(self, sequences: Sequence[Tokens]) -> Tensor:
        if self.answer_ids:
            logits: Tensor = self.backbone.token_logits(sequences, self.answer_ids)  # [pairs, answers]
        else:
            logits = self.backbone.class_logits(sequences)  # [pairs, labels]
            first_label = str(self.checkpoint.architecture.id2label[0]).lower()
            logits = logits if first_label in POSITIVE_LABELS else logits.flip(1)
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 0] - logits[:, 1]

    def save_settings(self, folder: Path) -> None:
        """Beside the backbone's own files, so that it scores alike here and in sentence-transformers."""
        from sentence_transformers.cross_encoder.modules import LogitScore

        task = "text-generation" if self.answer_ids else "sequence-classification"
        reading = {"method": "forward", "method_output_name": "logits"}
        modalities = {"text": reading}
        if self.chat:
            modalities["message"] = reading | {"format": "structured" if self.chat.structured else "flat"}
        transformer = self.config.transformer | {
            "transformer_task": task,
            "modality_config": modalities,
            "module_output_name": "causal_logits" if self.answer_ids else "scores",
            "max_seq_length": self.tokenizer.limit,
        }
        model = self.config.model | {"model_type": "CrossEncoder"}
        model |= {"prompts": {"query": self.prompt}, "default_prompt_name": "query" if self.prompt else None}
        modules = [LogitScore(*self.answer_ids)] if self.answer_ids else []
        replace(self.config, transformer=transformer, model=model).write(folder, modules)

    def _check_activation(self) -> None:
        """Scores are the logits, which rank alike only under an activation that keeps their order."""
        architecture = self.checkpoint.architecture
        activation = (
            self.config.model.get("activation_fn")
            or getattr(architecture, "sentence_transformers", {}).get("activation_fn")
            or getattr(architecture, "sbert_ce_default_activation_function", None)
        )
        if activation and activation.rpartition(".")[2] not in ORDER_KEEPING_ACTIVATIONS:
            raise UserError(
                f"'{self.checkpoint.config.model}' uses the activation {activation}, which isn't supported."
            )

    def _chat(self) -> Chat | None:
        config = self.config
        if config.transformer and not config.message_format:
            return None
        message_format = config.message_format or "auto"
        chat = find_chat(self.tokenizer.pretrained, PAIR_ROLES, self.prompt, message_format, **config.chat_options)
        if config.message_format and not chat:
            raise config.unsupported("a chat template without the roles query and document")
        return chat

    def _answer_ids(self, answers: tuple[str, str] | None) -> list[int]:
        if not self.checkpoint.is_causal or self.checkpoint.trained_labels:
            if self.config.modules:
                raise self.config.unsupported("LogitScore on a model that isn't a causal language model")
            return []
        if answers or not self.config.modules:
            return self.tokenizer.single_tokens(answers or ("yes", "no"))
        from sentence_transformers.cross_encoder.modules import LogitScore

        name, revision = self.config.source
        saved = LogitScore.load(name, subfolder=self.config.modules[0]["path"], revision=revision)
        return [token for token in (saved.true_token_id, saved.false_token_id) if token is not None]


def _in_float32(layer: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    """In half precision, logits of close candidates would tie. Autocast leaves a sum of products alone."""
    logits: Tensor = (inputs[0].float().unsqueeze(-2) * layer.weight.float()).sum(-1)
    return logits if layer.bias is None else logits + layer.bias
