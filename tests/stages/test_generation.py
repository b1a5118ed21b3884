import re

import pandas as pd
import pytest

import rankstack
from tests.support.planted import CUES, NAMES, write_eedi
from tests.support.server import competent, completion, failure, serving

FIELDS = {"question": "the question", "correct": "the right answer", "answer": "the wrong one"}


def stages(server, tiny, **settings):
    made = {"kind": "synthesize", "api": {"model": "m", "base_url": server.url}, "fields": FIELDS, "per_item": [1]}
    recall = {
        "kind": "two_tower",
        "backbone": {"model": tiny["bert"]},
        "train": {"data": ["train", "made"], "evals": 0},
    }
    return {"words": {"kind": "lexical"}, "made": made | settings, "recall": recall}


def asked_for(prompt):
    return NAMES.index(re.findall(r"(?:answer is|its answer|Item): (\w+)", prompt)[-1])


def test_bad_rows_are_dropped_and_counted_and_the_rest_train(run, tiny, trained_on, monkeypatch, tmp_path):
    def row(question="same", correct="a", answer="b"):
        return completion(
            f"<answer>draft</answer> <question>{question}</question>"
            f"<correct>{correct}</correct><answer>{answer}</answer>"
        )

    faults = {
        0: completion("<question>half", "length"),
        1: completion("I can't."),
        2: row(answer="a"),
        3: row(),
        4: row(),
        5: failure(400),
    }

    def script(prompt, seed):
        if "<verdict>" in prompt:
            return completion("<verdict>no</verdict>") if asked_for(prompt) == 6 else competent(prompt, seed)
        return faults.get(asked_for(prompt)) or competent(prompt, seed)

    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    with serving(script) as server:
        judge = {"api": {"model": "judge", "base_url": server.url}}
        result = run(stages(server, tiny, distinct=["correct", "answer"], judge=judge))
    dropped = dict.fromkeys(
        ["cut off", "malformed", "with equal fields", "duplicates", "refused", "rejected by the judge"], 1
    )
    assert result.metrics["stages"]["made"]["reports"] == [{"asked": 30, "kept": 24, "dropped": dropped}]
    assert set(trained_on[0].queries.query("id.str.startswith('made')")["answer"]) == {"b", *CUES[7:30]}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"sk-secret-value" in path.read_bytes()]


def test_rows_for_rare_items_and_their_examples_owe_nothing_to_the_validated_fold(run, tiny, trained_on, tmp_path):
    data = write_eedi(tmp_path / "data", questions=18)
    with serving(competent) as server:
        result = run(stages(server, tiny, per_item=[2, 1, 0], rewrites=1), data=str(data), split={"folds": 3})
    folds = pd.read_csv(result.folder / "folds.csv").set_index("query_id")["fold"]
    for fold, queries in enumerate(each.queries for each in trained_on):
        made, real = queries[queries["id"].str.startswith("made")], queries[~queries["id"].str.startswith("made")]
        assert fold not in set(folds[made["sources"].str.split().explode()])
        counts = real["answer"].str.split().str[0].value_counts().reindex(CUES[:30], fill_value=0)
        assert made["answer"].value_counts().to_dict() == (counts + (2 - counts).clip(lower=0)).to_dict()
    assert len(server.prompts) < sum(report["asked"] for report in result.metrics["stages"]["made"]["reports"])


def test_confusable_items_get_more_rows_and_are_named(run, tiny):
    with serving(competent) as server:
        run(stages(server, tiny, per_item=[0], confusions="words", per_confused=1, cluster=2))
    assert 0 < len(server.prompts) <= 30
    assert {prompt.count("Not to be confused with") for prompt in server.prompts} <= {0, 2}
    assert any("Not to be confused" in prompt for prompt in server.prompts)


def reasoning(server, **settings):
    guess = {"kind": "reason", "api": {"model": "m", "base_url": server.url}, "prompt": "Why {answer:1}"}
    return {"guess": guess | settings}


def test_a_written_field_reaches_later_stages_and_a_saved_run_calls_no_server_unasked(run, planted):
    with serving(lambda prompt, _: completion(NAMES[CUES.index(prompt.split()[1])])) as server:
        result = run(reasoning(server) | {"words": {"kind": "lexical", "query": "{guess}"}})
        assert result.metric == 1
        assert len(server.prompts) == len(set(server.prompts))
        with pytest.raises(rankstack.UserError, match=r"api\.base_url"):
            rankstack.predict(result.folder, data=planted["eedi"], cache="empty")
        again = rankstack.predict(
            result.folder, f"stages.guess.api.base_url={server.url}", data=planted["eedi"], cache="empty"
        )
    assert again.path.read_text() == result.submission.read_text()


@pytest.mark.parametrize(("side", "prompt"), [("query", "{answer:1}"), ("item", "{misconception}")])
def test_two_servers_with_one_model_name_share_no_text(run, side, prompt):
    def right(prompt, _):
        return completion(dict(zip(CUES + NAMES, NAMES + CUES, strict=True))[prompt])

    words = {"words": {"kind": "lexical", side: "{guess}"}}
    with serving(right) as good, serving(lambda *_: completion("no idea")) as poor:
        metrics = [run(reasoning(each, side=side, prompt=prompt) | words).metric for each in (good, poor, good)]
    assert metrics[0] == metrics[2] == 1 > metrics[1]
    assert sorted(good.prompts) == sorted(poor.prompts)


def test_a_field_with_holes_is_made_only_on_request_and_served_to_no_other_run(run, planted):
    refused, skip = {f"Why {CUES[0]}"}, "stages.guess.api.skip_unanswered=true"
    with serving(lambda prompt, _: failure(400) if prompt in refused else completion("sisy")) as server:
        stages = reasoning(server) | {"words": {"kind": "lexical", "query": "{guess}"}}
        run(stages, skip, "split.holdout=false")
        with pytest.raises(rankstack.UserError, match=r"stages\.guess: .* 1 rejected"):
            run(stages, "split.holdout=false")
        refused.clear()
        server.prompts.clear()
        folder = run(stages, "split.holdout=false").folder
        assert server.prompts == [f"Why {CUES[0]}"]
        rankstack.predict(folder, skip, f"stages.guess.api.base_url={server.url}", data=planted["eedi"])


def test_a_catalogues_texts_are_saved_with_the_run(run, planted):
    with serving(lambda prompt, _: completion(CUES[NAMES.index(prompt)])) as server:
        result = run(
            reasoning(server, side="item", prompt="{misconception}") | {"words": {"kind": "lexical", "item": "{guess}"}}
        )
    assert result.metric == 1
    assert (
        rankstack.predict(result.folder, data=planted["eedi"], cache="empty").path.read_text()
        == result.submission.read_text()
    )


def test_a_reasoner_learns_to_imitate_and_then_needs_no_teacher(run, tiny, planted):
    student = {"kind": "reason", "backbone": {"model": tiny["qwen2"]}, "prompt": "{answer:1}", "target": "{guess}"}
    student |= {"max_new_tokens": 3, "train": {"epochs": 25, "rate": 1e-2}}
    with serving(lambda prompt, _: completion(NAMES[CUES.index(prompt.split()[1])])) as server:
        result = run(reasoning(server) | {"student": student, "words": {"kind": "lexical", "query": "{student}"}})
    assert result.metric > 0.9
    assert (
        rankstack.predict(result.folder, data=planted["eedi"], cache="empty").path.read_text()
        == result.submission.read_text()
    )


def test_a_prompt_cannot_read_the_label(run):
    with serving(competent) as server, pytest.raises(rankstack.UserError, match="unknown query field 'misconception'"):
        run(reasoning(server, prompt="{misconception}") | {"words": {"kind": "lexical", "query": "{guess}"}})
