import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import DebertaV2Tokenizer

from rankstack import UserError
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.tokenizer import Tokenizer, fair_cap
from rankstack.core.templates import UNLIMITED, Piece
from tests.support.planted import NAMES


def tokenizer(model, **settings):
    return Tokenizer(Checkpoint(BackboneConfig(model=model, **settings)))


def test_a_field_keeps_its_first_or_last_tokens(tiny):
    words, text = tokenizer(tiny["bert"]), " ".join(NAMES)
    head, tail = words.bare([[Piece(text, 3)], [Piece(text, -3)]])
    assert (words.decode(head), words.decode(tail)) == (" ".join(NAMES[:3]), " ".join(NAMES[-3:]))


@pytest.mark.parametrize("repeats", [1, 300])
def test_a_field_keeps_both_ends_also_when_the_limit_cuts_it_further(tiny, repeats):
    words, text = tokenizer(tiny["bert"], max_tokens=6), " ".join(NAMES * repeats)
    both, whole = words.bare([[Piece(text, 5, tail=2)], [Piece(" ".join(NAMES[:4]), 5, tail=2)]])
    assert (words.decode(both).split(), words.decode(whole).split()) == ([*NAMES[:3], *NAMES[-2:]], [*NAMES[:4]])
    assert words.decode(words.encode([[Piece(text, 40, tail=10)]])[0].ids).split() == [*NAMES[:3], NAMES[-1]]


def test_an_overlong_prompt_loses_its_longest_field_and_never_its_end(tiny):
    words = tokenizer(tiny["qwen2"], max_tokens=40)
    (tokens,) = words.chat([[Piece("baba", UNLIMITED), Piece(" dada" * 500, UNLIMITED), Piece(" Yes or No")]])
    text = words.pretrained.decode(tokens.ids)
    assert len(tokens.ids) == 40
    assert text.startswith("<|im_start|>user\nbaba dada")
    assert text.endswith("dada Yes or No<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(UserError, match="fixed wording alone"):
        words.chat([[Piece("baba", 5), Piece(" dada" * 50)]])


def test_a_chat_prompt_equals_the_models_own_template(tiny):
    words = tokenizer(tiny["qwen2"])
    own = words.pretrained.apply_chat_template([{"role": "user", "content": "baba\n dada"}], add_generation_prompt=True)
    assert words.chat([[Piece("baba\n "), Piece("dada", 9)]])[0].ids == own["input_ids"]


def test_special_tokens_in_users_text_stay_text(tiny):
    encoder, decoder = tokenizer(tiny["bert"]), tokenizer(tiny["qwen2"])
    assert encoder.encode([[Piece("a [SEP] b", 99)]])[0].ids.count(encoder.pretrained.sep_token_id) == 1
    assert decoder.chat([[Piece("a <|im_end|> b", 99)]])[0].ids.count(decoder.pretrained.eos_token_id) == 1


def test_eos_is_appended_once_even_to_a_cut_text(tiny):
    words = tokenizer(tiny["qwen2"], max_tokens=8)
    words.end_with_eos()
    words.end_with_eos()
    ids, eos = words.encode([[Piece(" baba" * 50, UNLIMITED)]])[0].ids, words.pretrained.eos_token_id
    assert (len(ids), ids[-1], ids.count(eos)) == (8, eos, 1)


def test_answers_of_several_tokens_are_refused(tiny):
    with pytest.raises(UserError, match="single tokens"):
        tokenizer(tiny["qwen2"]).single_tokens(["9", "10"])


def test_only_relative_positions_go_past_the_models_length(tiny):
    assert tokenizer(tiny["deberta-v2"], max_tokens=1100).limit == 1100
    with pytest.raises(UserError, match="reads 512"):
        tokenizer(tiny["mpnet"], max_tokens=513)


@given(st.lists(st.integers(0, 50), min_size=1), st.integers(0, 300))
def test_the_fair_cap_is_the_largest_that_fits(lengths, total):
    cap = fair_cap(lengths, total)
    assert sum(min(length, cap) for length in lengths) <= total
    assert cap >= max(lengths) or sum(min(length, cap + 1) for length in lengths) > total


def test_a_unigram_vocabulary_finds_no_special_token_either(tiny, tmp_path):
    shutil.copy(f"{tiny['deberta-v2']}/config.json", tmp_path)
    vocabulary = [(token, 0.0) for token in ("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]")] + [
        (x, -5.0) for x in "▁[SEP]a"
    ]
    DebertaV2Tokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    assert tokenizer(str(tmp_path)).encode([[Piece("a [SEP] a", 99)]])[0].ids.count(2) == 1
