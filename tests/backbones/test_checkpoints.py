"""A checkpoint scores as the library that saved it would score, or is refused by the name of its feature."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from rankstack import UserError
from rankstack.backbones.adapters import average_checkpoints
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.shard import Shard
from rankstack.heads.base import Slate
from tests.support.building import CPU, catalogue_set, make_head
from tests.support.tiny import CHAT, SHAPE, save_tiny

QUERIES, ITEMS = ["baba koko", "dada riry sisy tity gaga"], ["gaga", "koko mumu baba " * 4, "tity, 12!"]
PAIRS = [(query, item) for query in QUERIES for item in ITEMS]
DATA = catalogue_set(QUERIES, ITEMS, [(0, 0)])
TEMPLATES = {"query": "{text}", "item": "{name}"}
RERANKER_CHAT = (
    "<|im_start|>user\n{% for m in messages %}{% if m.role in ('system', 'query', 'document') %}"
    "{{ m.role }}: {{ m.content | trim }}\n{% endif %}{% endfor %}<|im_end|>\n<|im_start|>assistant\n"
)


def head_of(kind, model, start=None, trains=False, runtime=CPU, lora=None, **settings):
    shard = Shard(DATA) if trains else None
    backbone = {"model": str(model), "lora": lora}
    return make_head(kind, "retrieval", shard, start, runtime, backbone=backbone, **TEMPLATES | settings).eval()


@torch.no_grad()
def table(head):
    """Queries by items, in the order in which they are listed above."""
    queries, items = (DATA.table(side).sort_values("id").index.to_numpy(copy=True) for side in ("query", "item"))
    if hasattr(head, "embed"):
        return (head.embed(DATA, "query")[queries] @ head.embed(DATA, "item")[items].T).numpy()
    slates = [Slate(query, items, np.ones(len(items))) for query in queries]
    return head.rescore(Shard(DATA), slates).pairs["score"].to_numpy().reshape(len(queries), -1)


def same(ours, theirs):
    assert np.ptp(ours) > 1e-3
    np.testing.assert_allclose(ours, np.reshape(np.asarray(theirs), ours.shape), atol=3e-5, rtol=1e-4)


def similarities(folder):
    peer = SentenceTransformer(str(folder))
    return peer.similarity(peer.encode_query(QUERIES, batch_size=1), peer.encode_document(ITEMS, batch_size=1))


def logits(folder):
    return CrossEncoder(str(folder)).predict(PAIRS, activation_fn=torch.nn.Identity(), batch_size=1)


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def base(kind, chat=None, auto_class=None, **changes):
    folder = Path(save_tiny(kind, Path("base").absolute(), **{"initializer_range": 0.2} | changes))
    if auto_class:
        auto_class.from_pretrained(folder).save_pretrained(folder)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if chat:
        (folder / "chat_template.jinja").write_text(chat)
    return folder


def classifier(kind, chat=None, **changes):
    return base(kind, chat, transformers.AutoModelForSequenceClassification, **{"num_labels": 1} | changes)


def embedder(folder, *after, transformer=None, **settings):
    stack = [modules.Transformer(str(folder), **transformer or {}), *(after or [modules.Pooling(32)])]
    SentenceTransformer(modules=stack, **settings).save("model", create_model_card=False)
    return Path("model").absolute()


def t5():
    folder = base("qwen2")
    config = transformers.T5Config(vocab_size=2000, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    transformers.T5EncoderModel(config).save_pretrained(folder)
    return folder


def nested(kind):
    folder = base("qwen2", CHAT)
    text = SHAPE | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 2000, "initializer_range": 0.2}
    if kind == "gemma3":
        vision = SHAPE | {"image_size": 16, "patch_size": 8}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    else:
        text |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
        text |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def last_token():
    return modules.Pooling(32, "lasttoken")


PROMPTS = {"prompts": {"query": "riry: ", "document": "sisy tity: "}}
EMBEDDERS = {
    "dot product": lambda: embedder(base("bert"), similarity_fn_name="dot"),
    "truncated": lambda: embedder(
        base("bert"), modules.Pooling(32), modules.Normalize(), truncate_dim=8, similarity_fn_name="dot"
    ),
    "normalised midway": lambda: embedder(
        base("bert"), modules.Pooling(32), modules.Normalize(), modules.Dropout(), modules.Dense(32, 8)
    ),
    "a default prompt": lambda: embedder(base("bert"), prompts={"query": "riry: "}, default_prompt_name="query"),
    "a length for each side": lambda: embedder(base("bert"), transformer={"query_length": 5, "document_length": 7}),
    "cut from the left": lambda: embedder(
        base("bert"), transformer={"max_seq_length": 6, "processor_kwargs": {"truncation_side": "left"}}
    ),
    "a BERT that is a decoder": lambda: embedder(base("bert", is_decoder=True)),
    "T5": lambda: embedder(t5()),
    "no end token": lambda: embedder(base("qwen3"), last_token(), **PROMPTS),
    "a prompt left out": lambda: embedder(base("qwen3"), modules.Pooling(32, include_prompt=False), **PROMPTS),
    "a chat template": lambda: embedder(base("qwen3", CHAT), last_token(), **PROMPTS),
    "bidirectional": lambda: embedder(base("gemma3_text", head_dim=8, use_bidirectional_attention=True), last_token()),
    "not causal": lambda: embedder(base("llama", is_causal=False), last_token()),
}


@pytest.mark.parametrize("feature", EMBEDDERS)
def test_an_embedder_gives_sentence_transformers_similarities_and_is_saved_so(feature, tmp_path):
    model = EMBEDDERS[feature]()
    expected = similarities(model)
    same(table(head_of("two_tower", model)), expected)
    (tuned := tmp_path / "tuned").mkdir()
    head_of("two_tower", model, trains=True).save(tuned)
    same(table(head_of("two_tower", tuned)), expected)
    same(table(head_of("two_tower", tuned)), similarities(tuned))


def saved_cross_encoder(folder, *stack, **settings):
    stack = [modules.Transformer(str(folder), transformer_task="text-generation"), *stack] if stack else None
    CrossEncoder(None if stack else str(folder), modules=stack, **settings).save("model", create_model_card=False)
    return Path("model").absolute()


def own_template():
    folder = base("qwen3", RERANKER_CHAT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    return folder


DEFAULT_PROMPT = {"prompts": {"judge": "riry sisy: "}, "default_prompt_name": "judge"}
RERANKERS = {
    "a decoder with a score head": lambda: classifier("qwen3", tie_word_embeddings=True),
    "the same with a template": lambda: classifier("qwen3", RERANKER_CHAT),
    "whose padding ends the template": lambda: classifier("llama", RERANKER_CHAT + "<|endoftext|>"),
    "that doesn't pack": lambda: classifier("gpt_neox"),
    "a language model with its own template": own_template,
    "with its own answers and prompt": lambda: saved_cross_encoder(
        base("qwen3", CHAT), LogitScore(300, 301), **DEFAULT_PROMPT
    ),
    "with one answer": lambda: saved_cross_encoder(base("qwen3"), LogitScore(300)),
    "an encoder with a prompt": lambda: saved_cross_encoder(classifier("bert"), **DEFAULT_PROMPT),
}


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("feature", RERANKERS)
def test_a_reranker_gives_cross_encoders_logits_and_is_saved_so(feature, lora, tmp_path):
    model = RERANKERS[feature]()
    expected = logits(model)
    same(table(head_of("pairwise", model)), expected)
    (tuned := tmp_path / "tuned").mkdir()
    head_of("pairwise", model, trains=True, lora=lora).save(tuned)
    same(table(head_of("pairwise", model, tuned)), expected)
    same(table(head_of("pairwise", model, tuned)), logits(tuned))


@pytest.mark.parametrize(("names", "sign"), [({}, 1), ({"id2label": {0: "relevant", 1: "irrelevant"}}, -1)])
def test_two_labels_score_by_their_difference_in_training_too(names, sign):
    model = classifier("bert", num_labels=2, **names)
    expected = sign * np.diff(logits(model))
    for trains in (False, True):
        same(table(head_of("pairwise", model, trains=trains)), expected)


def test_token_types_are_given_only_where_the_tokenizer_gives_them():
    model = classifier("bert")
    change(model / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    same(table(head_of("pairwise", model)), logits(model))
    assert not np.allclose(table(head_of("pairwise", model, token_types=True)).ravel(), logits(model), atol=1e-3)


@pytest.mark.parametrize(
    ("generation_prompt", "answer_prefix", "expected"),
    [
        ("assistant\n<think>\n", "assistant\n", "assistant\n<think>\n\n</think>\n\n"),
        ("assistant", "assistant[final]", "assistant[final]"),
    ],
)
def test_a_prompt_ends_where_the_answer_starts(generation_prompt, answer_prefix, expected):
    turns = "{% for m in messages %}{{ '@1' if m.role == 'assistant' else '' }}{{ m.content }}<|im_end|>{% endfor %}"
    chat = turns + "{% if add_generation_prompt %}{{ '@2' }}{% endif %}"
    head = head_of("listwise", base("qwen2", chat.replace("@1", answer_prefix).replace("@2", generation_prompt)))
    (prompt,) = head.prompts(DATA, [Slate(0, np.arange(2), np.ones(2))])
    assert head.tokenizer.pretrained.decode(prompt.ids).endswith(f"letter.<|im_end|>{expected}")


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_nested_text_config_scores_embeds_and_takes_adapters(kind, tmp_path):
    folder, sequences = nested(kind), [[5, 6, 7, 8], [5, 6, 9], [3]]
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    config = peft.LoraConfig(target_modules=r".*language_model.*up_proj", init_lora_weights=False)
    adapted = peft.get_peft_model(whole, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        outputs = [adapted(input_ids=torch.tensor([ids]), output_hidden_states=True) for ids in sequences]
        scorer = head_of("pairwise", folder, tmp_path / "adapter").backbone
        same(
            scorer.token_logits(list(map(Tokens, sequences)), [7, 3]).numpy(),
            [o.logits[0, -1, [7, 3]] for o in outputs],
        )
        encoder = head_of("two_tower", folder, tmp_path / "adapter").embedder.backbone
        same(encoder.final_states(list(map(Tokens, sequences))).numpy(), [o.hidden_states[-1][0, -1] for o in outputs])
    tuned = head_of("pairwise", folder, trains=True, lora={})
    assert all("vis" not in name for name, weight in tuned.named_parameters() if weight.requires_grad)
    tuned.save(tmp_path)
    same(table(head_of("pairwise", folder, tmp_path)), table(tuned))


def trained_adapter(model, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    return adapted, Path("adapter")


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "pissa", "use_rslora": True, "alpha_pattern": {"v_proj": 20}},
        {"init_lora_weights": "olora", "rank_pattern": {"q_proj": 2}},
        {"use_dora": True},
        {"alpha_pattern": {"^model.layers.0.self_attn.q_proj": 40}},
        {"bias": "all", "lora_bias": True},
        {"modules_to_save": ["embed_tokens", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_outputs_as_it_is_tuned_on_and_averaged(settings, tmp_path):
    folder, ids = base("qwen2", CHAT, tie_word_embeddings=True), [5, 6, 7, 8]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted, adapter = trained_adapter(model, **{"target_modules": ["q_proj", "v_proj"]} | settings)
    (again := tmp_path / "again").mkdir()
    head_of("pairwise", folder, adapter, trains=True).save(again)
    starts = [adapter, again]
    if not settings.get("use_dora"):
        average_checkpoints([again, again], tmp_path / "mean")
        starts.append(tmp_path / "mean")
    with torch.no_grad():
        expected = adapted(torch.tensor([ids]), output_hidden_states=True)
        for start in starts:
            ours = head_of("pairwise", folder, start).backbone.token_logits([Tokens(ids)], [7, 3])
            same(ours.numpy(), expected.logits[0, -1, [7, 3]])
        states = head_of("two_tower", folder, adapter).embedder.backbone.final_states([Tokens(ids)])
        same(states.numpy(), expected.hidden_states[-1][0, -1])


def test_an_adapter_brings_its_score_head_to_a_language_model():
    folder = base("qwen3")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    adapted, adapter = trained_adapter(model, task_type="SEQ_CLS", target_modules=["q_proj"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        expected = [adapted(**tokenizer(*pair, return_tensors="pt")).logits[0, 0] for pair in PAIRS]
    same(table(head_of("pairwise", folder, adapter)), expected)


@pytest.mark.parametrize(
    ("file", "values", "named"),
    [
        ("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"}, "similarity_fn_name manhattan"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 32}}, "query_expansion.length"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}},
            "pooler_output",
        ),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "mine.Swish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("adapter_config.json", {"peft_type": "IA3"}, "peft_type=IA3"),
        ("adapter_config.json", {"init_lora_weights": "corda"}, "init_lora_weights=corda"),
        ("adapter_config.json", {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ("adapter_config.json", {"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
    ],
)
def test_an_unsupported_feature_is_named_before_anything_trains(run, cascade, trained_on, file, values, named):
    model = embedder(base("bert"), modules.Pooling(32), modules.Dense(32, 8))
    _, adapter = trained_adapter(transformers.AutoModel.from_pretrained(model), target_modules=["query"])
    change((adapter if file.startswith("adapter") else model) / file, **values)
    second = {"kind": "two_tower", "backbone": {"model": str(model)}, "init_from": str(adapter)}
    with pytest.raises(UserError, match=named):
        run({"recall": cascade["recall"], "second": second})
    assert not trained_on


@pytest.mark.parametrize("kind", ["os.system", "mine.Pooling", "sentence_transformers.models.CNN"])
def test_a_checkpoint_cannot_name_code_to_import(kind):
    model = embedder(base("bert"))
    first, second = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([first, second | {"type": kind}]))
    with pytest.raises(UserError, match=f"module {kind}, which isn't supported"):
        head_of("two_tower", model)


def test_what_would_score_at_random_or_lose_the_prompt_is_refused():
    with pytest.raises(UserError, match="has 3 labels"):
        head_of("pairwise", classifier("bert", num_labels=3))
    with pytest.raises(UserError, match="drops a user's message"):
        table(head_of("listwise", base("qwen3", RERANKER_CHAT)))
    change((model := base("bert")) / "config.json", num_hidden_layers=3)
    with pytest.raises(UserError, match=r"lacks weights of its architecture, such as encoder\.layer\.2"):
        head_of("two_tower", model)


def test_a_fast_path_that_changes_the_output_is_left_out(monkeypatch, capsys):
    model = classifier("qwen3")
    expected = table(head_of("pairwise", model))
    assert "left out" not in capsys.readouterr().err
    monkeypatch.setattr("rankstack.backbones.engines.decoder.tree_mask", lambda *_: None)
    same(table(head_of("pairwise", model)), expected)
    assert "packing would change this model's output" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_with_fast_paths_off_the_model_is_transformers_own(kind):
    model = classifier(kind)
    head = head_of("pairwise", model, runtime=CPU.model_copy(update={"fast_paths": False}))
    assert all(not type(each).__module__.startswith("rankstack") for each in head.backbone.model.modules())
    assert head.backbone.model.config._attn_implementation == "sdpa"
    assert head.cost([Tokens([5, 6, 7])] * 2) == 6
    same(table(head), logits(model))
