"""What a race runs on: small real models in float32 on a CPU, and larger random ones in half precision on a GPU."""

import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
import transformers

from rankstack.recipes.schema import Recipe

ENCODER, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Weights this large keep texts apart in a random model, so that the sides' agreement says something.
BERT_BASE = {"model_type": "bert", "num_labels": 1, "initializer_range": 0.04}
DEBERTA_V3_SMALL = {"model_type": "deberta-v2", "hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12}
DEBERTA_V3_SMALL |= {"intermediate_size": 3072, "vocab_size": 128100, "position_biased_input": False}
DEBERTA_V3_SMALL |= {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
DEBERTA_V3_SMALL |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "initializer_range": 0.04}
RECIPES_ENCODERS = {"minilm": ENCODER, "mpnet": "sentence-transformers/all-mpnet-base-v2"}
RECIPES_ENCODERS |= {"modernbert": "answerdotai/ModernBERT-base"}
QWEN_1_5B = {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


class Rig:
    def __init__(self):
        self.on_gpu = torch.cuda.is_available()
        self.profile = "gpu" if self.on_gpu else "cpu"
        self.runtime = Recipe.load("eedi/demo", [f"profile={self.profile}", "runtime.processes=1"]).runtime
        self.device = self.runtime.device_type
        self._folder = tempfile.TemporaryDirectory()

    @property
    def dtype(self):
        return self.runtime.dtype

    @contextmanager
    def as_in_recipes(self, encoder):
        """Race one of the bundled recipes' encoders, in the precision that they would choose here."""
        before = self.runtime, self.encoder
        self.runtime = self.runtime.model_copy(update={"precision": "auto"})
        self.encoder = RECIPES_ENCODERS.get(encoder) or self._random(ENCODER, transformers.AutoModel, DEBERTA_V3_SMALL)
        try:
            yield
        finally:
            self.runtime, self.encoder = before

    def tolerance(self, in_float32, in_half):
        return in_float32 if self.dtype == torch.float32 else in_half

    def sized(self, on_cpu, on_gpu):
        return on_gpu if self.on_gpu else on_cpu

    @property
    def batch_sizes(self):
        """That a peer's encoder tries."""
        return self.sized((8, 16, 32, 64, 128), (64, 128, 256, 512, 1024))

    def loading(self, all_weights_train=False):
        """A peer's arguments: no dropout, and half precision for all weights but those that train."""
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return {
            "config_kwargs": no_dropout,
            "model_kwargs": {"dtype": torch.float32 if all_weights_train else self.dtype},
        }

    def now(self):
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    @cached_property
    def encoder(self):
        return self._model(ENCODER, transformers.AutoModel, BERT_BASE)

    @cached_property
    def cross_encoder(self):
        return self._model(CROSS_ENCODER, transformers.AutoModelForSequenceClassification, BERT_BASE)

    @cached_property
    def language_model(self):
        return self._model(LANGUAGE_MODEL, transformers.AutoModelForCausalLM, QWEN_1_5B)

    def _model(self, name, auto_class, shape):
        return self._random(name, auto_class, shape) if self.on_gpu else name

    def _random(self, name, auto_class, shape):
        """With that model's tokenizer. Speed doesn't depend on what the weights are."""
        folder = Path(self._folder.name, name, shape["model_type"])
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        torch.manual_seed(0)
        with torch.device(self.device):
            auto_class.from_config(transformers.AutoConfig.for_model(**shape)).to(self.dtype).save_pretrained(folder)
        return str(folder)


RIG = Rig()
