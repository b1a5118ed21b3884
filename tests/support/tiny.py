"""Random models of real architectures, small enough to train in a second."""

import string

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from tests.support.planted import WORDS

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
ENCODERS = {
    "bert": {"max_position_embeddings": 512},
    "mpnet": {"max_position_embeddings": 514},
    "modernbert": {"max_position_embeddings": 8192, "bos_token_id": 0, "cls_token_id": 0, "sep_token_id": 2},
    "deberta-v2": {"position_biased_input": False, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    | {"position_buckets": 32, "pooler_hidden_size": 32},
}
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def qwen_shape(size):
    """Of the Qwen2.5 model with this many billion weights, as its config has it."""
    shapes = {
        0.5: (896, 4864, 24, 14, 2),
        7: (3584, 18944, 28, 28, 4),
        14: (5120, 13824, 48, 40, 8),
        32: (5120, 27648, 64, 40, 8),
        72: (8192, 29568, 80, 64, 8),
    }
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    rest = {"vocab_size": 151936 if size < 7 else 152064, "tie_word_embeddings": size < 7, "initializer_range": 0.02}
    return dict(zip(names, shapes[size], strict=True)) | rest


def save_tiny(kind, folder, weights=torch.float32, **changes):
    """`weights` is their precision, or None for a config alone."""
    tokenizer = _byte_pairs() if kind not in ENCODERS else _word_pieces()
    extra = ENCODERS.get(kind, {"num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": None})
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(kind, **SHAPE | extra | ids | changes)
    torch.manual_seed(0)
    auto_class = transformers.AutoModel if kind in ENCODERS else transformers.AutoModelForCausalLM
    (auto_class.from_config(config, dtype=weights) if weights else config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _word_pieces():
    characters = string.ascii_lowercase + string.digits + string.punctuation
    # MPNet takes 1 for its padding id, whatever its config says.
    vocabulary = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *WORDS, *characters, *(f"##{c}" for c in characters)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({t: i for i, t in enumerate(vocabulary)}, unk_token="[UNK]")
    )
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor, backend.decoder = (
        processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0)),
        decoders.WordPiece(),
    )
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk", "mask")}
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=512, model_input_names=inputs, **special
    )


def _byte_pairs():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wording = (
        "A pupil chose a wrong answer in a maths quiz. Find the misconception behind it. Is this candidate right? "
        "Answer Yes or No. Candidate Correct Wrong Which with its letter user assistant markdown cell was taken out "
        "of Python notebook code that came next"
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word} {word}" for word in (*WORDS, *wording.split())], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        padding_side="left",
        chat_template=CHAT,
        model_max_length=4096,
    )
