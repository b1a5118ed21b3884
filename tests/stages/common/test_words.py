"""What a lexical stage matches: all of a text, in any script."""

import math

import pytest

from rankstack import UserError
from rankstack.artifacts.migrations import migrate
from rankstack.core.shard import Shard
from rankstack.recipes.schema import Recipe
from rankstack.stages.common.words import unicode_words
from rankstack.stages.lexical import LexicalModel
from tests.support.building import catalogue_set, key


def lexical(task="retrieval", **settings):
    return Recipe.of({"task": {"name": task}, "stages": {"words": {"kind": "lexical", **settings}}}).stages["words"]


def scores(config, query, items):
    data = catalogue_set([query], items)
    pairs = LexicalModel(config.model_copy(update={"item": "{name}"}), 1)(Shard(data)).pairs.set_index("item")
    return [pairs["score"][key(data, f"i{number}")] for number in range(len(items))]


@pytest.mark.parametrize("method", ["bm25", "tfidf"])
@pytest.mark.parametrize(
    ("query", "right", "wrong"),
    [
        ("上海", "我明天去上海开会", "他在海上钓鱼"),
        ("猫", "我家的猫很胖", "我家的狗很胖"),
        ("gpu", "这块GPU很快", "这块硬盘很快"),
        ("ｺｰﾋｰ", "毎朝コーヒーを飲む", "毎朝紅茶を飲む"),
        ("학교", "나는 학교에서 공부한다", "나는 집에서 공부한다"),
        ("ข้าวผัด", "ฉันชอบกินข้าวผัดมาก", "ฉันชอบดื่มกาแฟมาก"),
        ("ຕະຫຼາດ", "ຂ້ອຍໄປຕະຫຼາດມື້ນີ້", "ຂ້ອຍໄປໂຮງຮຽນມື້ນີ້"),
        ("សាលា", "ខ្ញុំទៅសាលារៀន", "ខ្ញុំទៅផ្សារ"),
        ("दिन", "आज का दिन अच्छा है", "दान दो"),
        ("பால்", "நான் பால் குடித்தேன்", "பல் வலி"),
        ("مدرسة", "هَذِهِ مَدْرَسَةٌ كَبِيرَةٌ", "هَذَا بَيْتٌ"),
        ("שלום", "שָׁלוֹם לְךָ", "בַּיִת"),
        ("STRASSE", "die Straße", "die Strafe"),
        ("usb3", "a \uff35\uff33\uff22\uff13 port", "a usb2 port"),
        ("caf\u00e9", "le cafe\u0301", "le cafard"),
        ("izmir", "İzmir", "Ankara"),
        ("network", "net\u00adwork", "net work"),
        ("acme", "Acme™ glue", "acne glue"),
    ],
)
def test_the_match_wins_in_any_script(method, query, right, wrong):
    match, other, _ = scores(lexical(method=method), query, [right, wrong, "zzz"])
    assert match > other


def test_combining_marks_stay_in_their_word_and_ascii_splits_the_same_beside_them():
    assert unicode_words("हिन्दी தமிழ் read_csv(X2)") == ["हिन्दी", "தமிழ்", *unicode_words("read_csv(X2)")]
    assert sorted(unicode_words("東京、都")) == sorted(["東", "京", "東京", "都"])


def test_only_the_users_own_budgets_hold():
    assert lexical().item == "{title} {text}"
    assert lexical("ai4code").query == "{markdown}"
    assert lexical("eedi").query == "{subject}. {construct}.\n{question}\nCorrect: {correct}\nWrong: {answer}"
    query, items = "filler " * 400 + "walrus", ["walrus", "seal"]
    assert scores(lexical(method="bm25"), query, items)[0] > 0
    assert scores(lexical(method="bm25", query="{text:400}"), query, items) == [0, 0]


def test_stems_and_stop_words_follow_the_language():
    def matches(query, item, **settings):
        return scores(lexical(method="bm25", **settings), query, [item, "zzz"])[0] > 0

    assert matches("connected", "connections")
    assert not matches("connected", "connections", stem=False)
    assert matches("Katzen", "Katze", language="german")
    assert matches("IRMAK", "\u0131rmak", language="turkish")
    assert matches("und", "und") and not matches("und", "und", language="german")
    assert matches("the", "the", language=None) and not matches("the", "the")
    assert not lexical("eedi").stem and not lexical("ai4code").stem and lexical("eedi", language="french").stem
    with pytest.raises(UserError, match=r"stages\.words\.language: unknown language 'germen'\. Did you mean 'german'"):
        lexical(language="germen")


@pytest.mark.parametrize(("k1", "b"), [(1.5, 0.75), (0.9, 0.4), (2, 0)])
def test_bm25_is_lucenes_formula(k1, b):
    found = scores(lexical(method="bm25", k1=k1, b=b), "owl", ["owl owl elk", "elk"])
    assert found == pytest.approx([math.log(2) * 2 / (2 + k1 * (1 - b + b * 3 / 2)), 0])


def test_a_stage_of_format_1_matches_and_lists_as_it_did():
    saved = {"kind": "lexical", "method": "bm25", "query": "{text:1}", "train_depth": None, "depth": None}
    recipe = {"task": {"name": "retrieval", "depth": 500}, "stages": {"words": saved}}
    config = Recipe.of(migrate({"format": 1, "recipe": recipe})["recipe"]).stages["words"]
    assert (config.depth, config.k1) == (100, 1.5)
    assert scores(config, "owls", ["owl", "elk"]) == [0, 0]
    whole, part = scores(config, "上海大学 elk", ["上海大学", "上海 elk"])
    assert whole > part == 0
