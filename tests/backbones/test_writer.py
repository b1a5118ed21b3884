from collections import Counter

import pytest

from rankstack import UserError
from rankstack.backbones.decoder import Decoder, Reply
from rankstack.backbones.writer import Writer, WriterConfig
from rankstack.core.settings import parse
from rankstack.core.templates import Piece
from tests.support.building import CPU
from tests.support.server import completion, failure, serving

KEY = "sk-test-0123456789"


def write(server, prompts, cache, **api):
    config = WriterConfig(api={"model": "m", "base_url": server.url, "retries": 2} | api)
    return Writer(config, CPU, cache).write([[Piece(text)] for text in prompts], "test")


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
    with serving(lambda prompt, _: replies[prompt]) as server:
        assert write(server, "abc", tmp_path) == [Reply("half", False), Reply("", False), Reply("whole", True)]
        with pytest.raises(UserError, match="too long"):
            write(server, "b", tmp_path)


@pytest.mark.parametrize("fault", [failure(500), (200, "<html>")])
def test_an_interrupted_job_never_pays_twice(fault, tmp_path):
    with serving(lambda prompt, _: fault if prompt == "c" else completion(prompt)) as server:
        with pytest.raises(UserError, match="run again to go on"):
            write(server, "abc", tmp_path, concurrency=1)
        assert server.prompts == list("abccc")
    with serving(lambda prompt, _: completion(prompt)) as server:
        assert [reply.text for reply in write(server, "abcc", tmp_path)] == list("abcc")
        assert server.prompts == ["c"]


def test_the_key_is_sent_and_never_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(lambda *_: failure(401, f"Incorrect key: {KEY}")) as server, pytest.raises(UserError) as error:
        write(server, "a", tmp_path)
    assert server.keys == {f"Bearer {KEY}"}
    assert "Incorrect key: [key]" in str(error.value)


@pytest.mark.parametrize("api", [{"key": KEY}, {"key_variable": KEY}, {"base_url": f"http://me:{KEY}@127.0.0.1/v1"}])
def test_a_key_in_the_config_is_refused_without_being_repeated(api):
    with pytest.raises(UserError) as error:
        parse(WriterConfig, {"api": {"model": "m"} | api})
    assert KEY not in str(error.value)


def test_a_local_model_writes_once_too(tiny, tmp_path, monkeypatch):
    config, prompts = (
        WriterConfig(backbone={"model": tiny["qwen2"]}, max_new_tokens=5, temperature=1),
        [[Piece("baba")]] * 2,
    )
    first = Writer(config, CPU, tmp_path).write(prompts, "test", draws=[0, 1])
    assert first[0] != first[1]
    monkeypatch.delattr(Decoder, "generate")
    assert Writer(config, CPU, tmp_path).write(prompts, "test", draws=[0, 1]) == first
