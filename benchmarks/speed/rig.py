"""What a race runs on: small real models in float32 on a CPU, and larger random ones in half precision on a GPU."""

import tempfile
import time
from functools import cached_property
from pathlib import Path

import torch
import transformers

from rankstack.recipes.schema import Recipe

ENCODER, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Weights this large keep texts apart in a random model, so that the sides' agreement says something.
BERT_BASE = {"model_type": "bert", "num_labels": 1, "initializer_range": 0.04}
QWEN_1_5B = {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


class Rig:
    def __init__(self):
        self.on_gpu = torch.cuda.is_available()
        self.profile = "gpu" if self.on_gpu else "cpu"
        self.runtime = Recipe.load("eedi/demo", [f"profile={self.profile}", "runtime.processes=1"]).runtime
        self.device, self.dtype = self.runtime.device_type, self.runtime.dtype
        self._folder = tempfile.TemporaryDirectory()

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
        """On a GPU, only its tokenizer is used. Speed doesn't depend on what the weights are."""
        if not self.on_gpu:
            return name
        folder = Path(self._folder.name, name)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        torch.manual_seed(0)
        with torch.device(self.device):
            auto_class.from_config(transformers.AutoConfig.for_model(**shape)).to(self.dtype).save_pretrained(folder)
        return str(folder)


RIG = Rig()
