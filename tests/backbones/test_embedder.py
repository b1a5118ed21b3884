import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from rankstack import UserError
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.embedder import Embedder
from rankstack.core.templates import UNLIMITED, Piece
from tests.support.building import CPU, disturb

TEXTS = ["baba", "dada koko riry " * 9, "", "gaga, 12!", "baba dada"]


def embedder(model, pooling="auto", folder=None, trainable=False, **settings):
    built = Embedder(Checkpoint(BackboneConfig(model=str(model), **settings), folder), pooling)
    built.load(CPU, trainable)
    return built.eval()


def vectors(model, texts=TEXTS, side="query"):
    with torch.no_grad():
        return model(model.tokenise([[Piece(text, UNLIMITED)] for text in texts], side))


def same(ours, theirs):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "pooling"),
    [
        ("bert", "mean"),
        ("bert", "cls"),
        ("bert", "lstm_attention"),
        ("mpnet", "attention"),
        ("deberta-v2", "mean"),
        ("qwen2", "auto"),
    ],
)
def test_a_batch_equals_its_texts_one_by_one(tiny, kind, pooling):
    model = disturb(embedder(tiny[kind], pooling, trainable=True))
    same(vectors(model), torch.cat([vectors(model, [text]) for text in TEXTS]))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_checkpoints_pooling_prompts_and_layers_are_honoured_and_saved(tiny, tmp_path, include_prompt):
    stack = [modules.Transformer(tiny["bert"]), modules.Pooling(32, "max", include_prompt), modules.Dense(32, 8)]
    peer = SentenceTransformer(modules=stack, prompts={"query": "riry: ", "document": "sisy tity: "})
    peer.save(str(tmp_path / "theirs"), create_model_card=False)
    ours = embedder(tmp_path / "theirs")
    ours.save(tmp_path / "ours")
    for model in (peer, SentenceTransformer(str(tmp_path / "ours"))):
        same(vectors(ours), model.encode_query(TEXTS, normalize_embeddings=True))
        same(vectors(ours, side="item"), model.encode_document(TEXTS, normalize_embeddings=True))
    both = [tokens for side in ("query", "item") for tokens in ours.tokenise([[Piece(text)] for text in TEXTS], side)]
    same(ours(both), torch.cat([vectors(ours), vectors(ours, side="item")]))


@pytest.mark.parametrize(
    ("kind", "pooling", "lora"),
    [
        ("bert", "mean", None),
        ("bert", "cls", {}),
        ("qwen2", "auto", None),
        ("qwen2", "auto", {}),
        ("mpnet", "lstm_attention", None),
    ],
)
def test_a_saved_model_gives_equal_vectors_here_and_in_sentence_transformers(tiny, tmp_path, kind, pooling, lora):
    model = disturb(embedder(tiny[kind], pooling, trainable=True, lora=lora))
    expected = vectors(model)
    model.save(tmp_path)
    same(vectors(embedder(tiny[kind], folder=tmp_path)), expected)
    same(expected, SentenceTransformer(str(tmp_path), trust_remote_code="attention" in pooling).encode(TEXTS))


def test_the_real_minilm_gives_sentence_transformers_vectors():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["Adds the denominators", "import pandas as pd\n" * 99, "é 数"],
    )
    same(vectors(embedder(name), texts), SentenceTransformer(name).encode(texts))


@pytest.mark.parametrize(
    ("kind", "layers"), [("bert", 0), ("bert", 1), ("mpnet", 0), ("modernbert", 1), ("deberta-v2", 1), ("qwen2", 1)]
)
def test_a_model_is_cut_to_its_first_layers_and_saved_so(tiny, tmp_path, kind, layers):
    whole = embedder(tiny[kind], "mean").requires_grad_(False)
    body = whole.backbone.model
    stack = next(each for each in body.modules() if isinstance(each, torch.nn.ModuleList))
    del stack[layers:]

    cut = embedder(tiny[kind], "mean", trainable=True, layers=layers)
    same(vectors(cut), vectors(whole))
    cut.save(tmp_path)
    same(vectors(embedder(tmp_path, "mean")), vectors(whole))


def test_a_model_refuses_a_number_of_layers_that_it_cannot_run_with(tiny):
    with pytest.raises(UserError, match="layers is 3, but the model has only 2"):
        embedder(tiny["bert"], layers=3)
    with pytest.raises(UserError, match="not for modernbert"):
        embedder(tiny["modernbert"], layers=0)
