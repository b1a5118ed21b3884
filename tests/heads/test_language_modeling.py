import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.core.templates import Piece
from rankstack.heads.language_modeling import IGNORED, MaskedLanguageModel, Reasoner, Texts
from tests.support.building import CPU, assert_same_step, gradients, step_gradients
from tests.support.planted import NAMES


@pytest.mark.parametrize("kind", ["bert", "mpnet", "deberta-v2", "qwen2"])
def test_projecting_only_the_targets_equals_the_plain_loss(tiny, tmp_path, kind):
    checkpoint, causal = Checkpoint(BackboneConfig(model=tiny[kind])), kind == "qwen2"
    head = Reasoner(checkpoint, 8, CPU) if causal else MaskedLanguageModel(checkpoint, 0.3, CPU)
    head.save(tmp_path)
    model = (AutoModelForCausalLM if causal else AutoModelForMaskedLM).from_pretrained(tmp_path)
    drafts = [[Piece(" ".join(NAMES[:count]))] for count in (3, 20, 9)]

    def batch():
        return Texts(drafts, np.random.default_rng(0), drafts[::-1])

    def plain_loss():
        examples = head.examples(batch())
        logits = torch.cat([model(torch.tensor(ids)[None]).logits[0] for ids, _ in examples])
        targets = torch.tensor(np.concatenate([targets for _, targets in examples]))
        return torch.nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED)

    loss, found = step_gradients(head, batch())
    assert_same_step(
        (loss, {name.removeprefix("backbone.model."): each for name, each in found.items()}),
        gradients(model, [plain_loss]),
    )
