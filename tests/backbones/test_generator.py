import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from rankstack import UserError
from rankstack.backbones.engines.decoder import Decoder, Reply
from rankstack.backbones.generator import Generator, GeneratorConfig
from rankstack.core.files import digest
from rankstack.core.settings import parse
from rankstack.core.templates import Piece
from rankstack.stages.reason import ReasonConfig
from tests.support.building import CPU
from tests.support.server import completion, failure, serving

KEY = "sk-test-0123456789"


def write(server, prompts, cache, **api):
    config = GeneratorConfig(api={"model": "m", "base_url": server.url, "retries": 2} | api)
    return Generator(config, CPU, cache).generate([[Piece(text)] for text in prompts], "test")


@pytest.mark.parametrize(
    "fault",
    [failure(429), failure(500), (None, '{"choices": ['), (200, "<html>"), (200, "{}"), (200, '{"choices": []}')],
    ids=["429", "500", "dropped", "not json", "no choices", "empty choices"],
)
def test_passing_faults_are_retried(fault, tmp_path):
    tries = Counter()

    def script(prompt, _):
        tries[prompt] += 1
        return fault if tries[prompt] == 1 else completion(prompt.upper())

    with serving(script) as server:
        assert write(server, ["a", "b"], tmp_path) == [Reply("A", True), Reply("B", True)]


def test_cut_off_and_rejected_replies_are_marked(tmp_path):
    replies = {"a": completion("half", "length"), "b": failure(400, "too long"), "c": completion("whole")}
    with serving(lambda prompt, _: replies.get(prompt, failure(400))) as server:
        assert write(server, "abc", tmp_path) == [Reply("half", False), Reply("", False), Reply("whole", True)]
        with pytest.raises(UserError, match="too long"):
            write(server, "b", tmp_path)


@pytest.mark.parametrize("fault", [failure(500), (200, "<html>")])
def test_an_interrupted_job_never_pays_twice(fault, tmp_path):
    replies = {"c": fault}
    with serving(lambda prompt, _: replies.get(prompt) or completion(prompt)) as server:
        with pytest.raises(UserError, match=r"1 of 3 prompts unanswered.*run again to go on"):
            write(server, "abc", tmp_path, concurrency=1)
        assert server.prompts == list("abccc")
        replies.clear()
        server.prompts.clear()
        assert [reply.text for reply in write(server, "abcc", tmp_path)] == list("abcc")
        assert server.prompts == ["c"]


def write_field(server, prompts, cache, temperature=0.0, **api):
    api = {"model": "m", "base_url": server.url, "concurrency": 1} | api
    config = ReasonConfig(kind="reason", prompt="", api=api, temperature=temperature)
    return [reply.text for reply in Generator(config, CPU, cache).generate([[Piece(text)] for text in prompts], "test")]


UNANSWERED = [
    (failure(400, "too long"), "rejected .*too long"),
    (failure(413, "too large"), "rejected .*too large"),
    (completion(None, refusal="I won't"), "refused by the model .*I won't"),
    (completion("It began", "content_filter"), "stopped by its content filter"),
    (completion("It began", "error"), "broken off"),
    (completion(None), "empty"),
    (completion(" \n"), "empty"),
    (completion("<think>hm</think>\n"), "empty"),
    (completion("", "length"), "spent on reasoning .*max_new_tokens"),
    (completion("<think>hm, so", "length"), "spent on reasoning"),
]


@pytest.mark.parametrize(("fault", "cause"), UNANSWERED)
def test_a_prompt_with_no_answer_stops_the_job_and_alone_is_asked_again(fault, cause, tmp_path):
    replies = {"b": fault, "d": fault}
    with serving(lambda prompt, _: replies.get(prompt) or completion(prompt.upper())) as server:
        with pytest.raises(UserError, match=f"2 of 4 prompts unanswered: 2 {cause}"):
            write_field(server, "abcd", tmp_path)
        assert write_field(server, "abcd", tmp_path, skip_unanswered=True) == ["A", "", "C", ""]
        assert write_field(server, "b", tmp_path, skip_unanswered=True) == [""]
        replies.clear()
        server.prompts.clear()
        assert write_field(server, "abcd", tmp_path) == list("ABCD")
        assert server.prompts == ["b", "d"]


@pytest.mark.parametrize("writing", [write, write_field])
def test_spent_credit_stops_even_a_job_that_may_skip_prompts(writing, tmp_path):
    api = {"concurrency": 1, "skip_unanswered": writing is write_field}
    with (
        serving(
            lambda prompt, _: failure(400, "no credit") if len(server.prompts) > 2 else completion(prompt)
        ) as server,
        pytest.raises(UserError, match=r"3 of 5 .*no credit.*fails other prompts too"),
    ):
        writing(server, "abcde", tmp_path, **api)


def test_a_stage_that_drops_refusals_still_stops_at_an_empty_reply(tmp_path):
    with serving(lambda prompt, _: completion(prompt.strip("b"))) as server, pytest.raises(UserError, match="1 empty"):
        write(server, "ab", tmp_path)


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("\n<think>one\ntwo</think>\n\nSo.", "So."),
        ("opened by the template</think>So.", "So."),
        ("Write <think>this</think> first.", "Write <think>this</think> first."),
    ],
)
def test_leading_thoughts_are_no_part_of_a_reply(said, kept, tmp_path):
    with serving(lambda *_: completion(said)) as server:
        assert write_field(server, "a", tmp_path) == [kept]


def test_a_reasoning_model_gets_its_effort_and_no_temperature(tmp_path):
    with serving(lambda prompt, _: completion(prompt)) as server:
        write_field(server, "a", tmp_path)
        for effort in ("low", "high", "low"):
            write_field(server, "a", tmp_path, temperature=None, reasoning_effort=effort)
    sent = [{key: each[key] for key in each.keys() & {"temperature", "reasoning_effort"}} for each in server.requests]
    assert sent == [{"temperature": 0}, {"reasoning_effort": "low"}, {"reasoning_effort": "high"}]
    with pytest.raises(UserError, match="A backbone needs a number"):
        parse(GeneratorConfig, {"backbone": {"model": "m"}, "temperature": None})


def test_replies_saved_without_their_server_go_to_one_server_and_empty_ones_to_none(tmp_path):
    author, saved = digest("m", None, 256, 0.0), {"a": "<think>hm</think>paid", "b": "", "c": "paid"}
    with closing(sqlite3.connect(tmp_path / "replies.sqlite", isolation_level=None)) as reply_cache:
        reply_cache.execute("CREATE TABLE replies (name TEXT PRIMARY KEY, text TEXT, complete INTEGER)")
        for prompt, text in saved.items():
            reply_cache.execute("INSERT INTO replies VALUES (?, ?, 1)", [digest(author, [Piece(prompt)], 0), text])
    with serving(lambda *_: completion("one")) as one, serving(lambda *_: completion("two")) as two:
        assert write_field(one, "ab", tmp_path) == ["paid", "one"]
        assert write_field(two, "abc", tmp_path) == ["two"] * 3
        assert write_field(one, "abc", tmp_path, base_url=f"{one.url}/") == ["paid", "one", "paid"]
        assert one.prompts == ["b"]


def test_the_key_is_sent_and_never_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(lambda *_: failure(401, f"Incorrect key: {KEY}")) as server, pytest.raises(UserError) as error:
        write(server, "a", tmp_path)
    assert server.keys == {f"Bearer {KEY}"}
    assert "Incorrect key: [key]" in str(error.value)


@pytest.mark.parametrize("api", [{"key": KEY}, {"key_variable": KEY}, {"base_url": f"http://me:{KEY}@127.0.0.1/v1"}])
def test_a_key_in_the_config_is_refused_without_being_repeated(api):
    with pytest.raises(UserError) as error:
        parse(GeneratorConfig, {"api": {"model": "m"} | api})
    assert KEY not in str(error.value)


def test_a_local_model_writes_once_too(tiny, tmp_path, monkeypatch):
    config, prompts = (
        GeneratorConfig(backbone={"model": tiny["qwen2"]}, max_new_tokens=5, temperature=1),
        [[Piece("baba")]] * 2,
    )
    first = Generator(config, CPU, tmp_path).generate(prompts, "test", draws=[0, 1])
    assert first[0] != first[1]
    monkeypatch.delattr(Decoder, "generate")
    assert Generator(config, CPU, tmp_path).generate(prompts, "test", draws=[0, 1]) == first
