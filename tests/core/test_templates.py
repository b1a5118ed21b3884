import pandas as pd
import pytest

from rankstack import UserError
from rankstack.core.data import RankingSet
from rankstack.core.templates import Template, plain_text, without_budgets
from tests.support.building import catalogue_set


def test_users_text_is_never_parsed():
    text = "{name} ${oc.env:HOME} {{ %s"
    drafts = Template("{{{text}}}", "query").drafts(catalogue_set([text], ["a"]), [0])
    assert plain_text(drafts[0]) == "{" + text + "}"


def test_budgets_cut_fields_from_either_end_and_never_the_wording():
    drafts = Template("{text:2}|{text:-2}|{text:9} end", "query").drafts(catalogue_set(["a b  c d"], ["x"]), [0])
    assert plain_text(drafts[0]) == "a b|c d|a b  c d end"


def test_a_budget_for_both_ends_drops_the_middle_and_repeats_nothing():
    drafts = Template("{text:2+1}|{text:3+2}", "query").drafts(catalogue_set(["a b c d e"], ["x"]), [0])
    assert plain_text(drafts[0]) == "a b e|a b c d e"
    assert without_budgets("{text:2+1}") == "{text}"


def test_neighbours_stop_at_the_edges_of_their_pool():
    items = pd.DataFrame({"id": list("abcde"), "pool": [1, 1, 1, 2, 2], "code": list("ABCDE")})
    data = RankingSet.build(pd.DataFrame({"id": ["q"], "pool": [1]}), items, ordered=True)
    drafts = Template("{code[-1]}<{code}>{code[1]} {place}/{item_count}", "item").drafts(data, items=data.items.index)
    assert list(map(plain_text, drafts)) == ["<A>B 0/3", "A<B>C 1/3", "B<C> 2/3", "<D>E 0/2", "D<E> 1/2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{txet}", "unknown query field 'txet'. Did you mean 'text'"),
        ("{item.name}", "unknown item field"),
        ("{text[1]}", "only items of an ordered pool"),
        ("{text", "unmatched brace"),
        ("{text.__class__}", "expected {field}"),
        ("{text:0}", "expected {field}"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UserError, match=message):
        Template(text, "query").check({"query": ["text"]}, ordered=False)


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("今天天气很好", "今天", "很好"),
        ("GPU很快 ok", "GPU很", "快 ok"),
        ("น้ำดี", "น้ำ", "ำดี"),
        ("나는 학교에 간다", "나는 학교에", "학교에 간다"),
    ],
)
def test_a_character_of_an_unspaced_script_counts_as_a_word(text, first, last):
    drafts = Template("{text:2}|{text:-2}|{text:6}", "query").drafts(catalogue_set([text], ["x"]), [0])
    assert plain_text(drafts[0]) == f"{first}|{last}|{text}"


def test_dropping_budgets_leaves_the_rest():
    assert without_budgets("{{a:1}} {{{item.code[-1]:-25}}} {b} 1:2") == "{{a:1}} {{{item.code[-1]}}} {b} 1:2"
