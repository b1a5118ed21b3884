import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from rankstack import UserError
from rankstack.core.shard import Shard
from rankstack.heads.base import Slate, matrix_loss, slate_loss
from rankstack.heads.losses import BinaryCrossEntropy, LambdaLoss, MarginMse, Softmax
from rankstack.testing import random_scores
from rankstack.trainers.negatives import Negatives, Sampler, Teacher
from tests.support.building import make_head, shard_of, step_gradients

LOGITS, NAN = torch.tensor([0.5, 2.0, -1.0, 0.0]), math.nan
LOSSES = [Softmax(label_smoothing=0.1), BinaryCrossEntropy(), LambdaLoss(), MarginMse()]


def slate(loss, relevance, teacher=None):
    grades, count = np.array(relevance, float), len(relevance)
    teacher = np.array(teacher or [NAN] * count)
    return Slate(0, np.arange(count), np.ones(count), grades / (grades.sum() or 1), grades, teacher, loss=loss)


def value(loss, relevance, teacher=None):
    return slate_loss([LOGITS], [slate(loss, relevance, teacher)])


def test_softmax_and_binary_cross_entropy_equal_torchs():
    expected = functional.cross_entropy(LOGITS, torch.tensor(2), label_smoothing=0.2)
    torch.testing.assert_close(value(Softmax(label_smoothing=0.2), [0, 0, 1, 0]), expected)
    truth, weight = torch.tensor([0.0, 0, 1, 0]), torch.tensor(3.0)
    expected = functional.binary_cross_entropy_with_logits(LOGITS, truth, pos_weight=weight, reduction="sum") / 6
    torch.testing.assert_close(value(BinaryCrossEntropy(), [0, 0, 2, 0]), expected)


def test_lambda_loss_equals_the_papers_sum_over_pairs():
    grades, ranks, expected = [1, 0, 3, 0], [2, 1, 4, 3], 0
    ideal = 3 / math.log2(2) + 1 / math.log2(3)
    for i, j in np.argwhere(np.subtract.outer(grades, grades) > 0):
        apart = abs(ranks[i] - ranks[j])
        rho = abs(1 / math.log2(1 + ranks[i]) - 1 / math.log2(1 + ranks[j]))
        delta = 1 / math.log2(1 + apart) - 1 / math.log2(2 + apart)
        expected -= (rho + 10 * delta) * (grades[i] - grades[j]) / ideal * functional.logsigmoid(LOGITS[i] - LOGITS[j])
    torch.testing.assert_close(value(LambdaLoss(), grades), expected)


def test_margin_mse_compares_only_what_the_teacher_scored():
    expected = ((0.5 - 2.0 - 3) ** 2 + (0.5 - 0.0 - 1) ** 2) / 2
    assert value(MarginMse(), [1, 0, 0, 0], [4, 1, NAN, 3]).item() == pytest.approx(expected)
    assert value(MarginMse(), [1, 0, 0, 0]) == 0


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: type(loss).__name__)
def test_padding_and_masked_items_change_no_loss_and_get_no_gradient(loss):
    slates = [slate(loss, [1, 0, 2, 0], [4, 1, 2, 3]), slate(loss, [0, 1], [0, 1]), slate(loss, [0, 0, 0])]
    alone = sum(slate_loss([LOGITS[: len(each.items)]], [each]) for each in slates)
    torch.testing.assert_close(slate_loss([LOGITS[: len(each.items)] for each in slates], slates), alone)
    logits, mask = LOGITS.repeat(3, 1).requires_grad_(), np.arange(4) < np.array([[4], [2], [3]])
    (together := matrix_loss(logits, slates, np.arange(4), mask)).backward()
    torch.testing.assert_close(together, alone)
    assert logits.grad.isfinite().all()
    assert not logits.grad[~mask].any()


@pytest.mark.parametrize("kind", ["two_tower", "late_interaction", "pairwise", "listwise", "context", "grid", "joint"])
def test_every_head_descends_on_every_loss(tiny, planted, kind):
    data = shard_of("retrieval", planted["retrieval"]).data
    shard = Shard(data, {"earlier": random_scores(data), "teacher": random_scores(data, 1, bonus=2)})
    backbone = {} if kind == "grid" else {"backbone": {"model": tiny["qwen2" if kind == "listwise" else "bert"]}}
    found = []
    for loss in LOSSES:
        head = make_head(kind, "retrieval", shard, **backbone).eval()
        teacher = Teacher(stage="teacher") if loss.teacher == "required" else None
        sampler = Sampler(shard, Negatives(stage="earlier"), 4, teacher, head.needs_answer, loss)
        with torch.no_grad():  # a random model's logits are nearly tied, and LambdaLoss jumps as ranks swap
            for weight in head.parameters():
                weight += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
        optimizer = torch.optim.Adam(head.parameters(), 1e-5)
        for _ in range(2):
            found.append(step_gradients(head, sampler.batch(np.arange(8), np.random.default_rng(0)))[0])
            optimizer.step()
        assert found[-1] < found[-2]
    assert len(set(found)) == len(found)


def test_a_graded_loss_sees_all_of_a_querys_positives(planted):
    shard = shard_of("retrieval", planted["retrieval"], 40)
    rows = np.arange(len(shard.data.queries))
    slates = Sampler(shard, Negatives(), 3, None, loss=LambdaLoss()).batch(rows, np.random.default_rng(0)).slates
    assert all(set(each.items[each.relevance > 0]) == set(each.positives) for each in slates)
    assert any({1, 2} <= set(each.relevance) for each in slates)


def test_a_recipe_names_a_loss_which_retrains_and_has_to_suit_its_teacher(run, cascade):
    stages = {name: cascade[name] for name in ("lexical", "recall")}
    taught = ["stages.recall.loss=margin_mse", "stages.recall.train.teacher.stage=lexical"]
    changes = [
        [],
        ["stages.recall.loss=bce"],
        ["stages.recall.loss=bce", "stages.recall.loss.positive_weight=1"],
        taught,
    ]
    losses = [run(stages, "until=recall", *each).metrics["stages"]["recall"]["loss"] for each in changes]
    assert len(set(losses)) == len(changes)
    with pytest.raises(UserError, match=r"margin_mse needs a train\.teacher"):
        run(stages, taught[0])
    with pytest.raises(UserError, match=r"bce takes no train\.teacher"):
        run(stages, "stages.recall.loss=bce", taught[1])
    with pytest.raises(UserError, match="Did you mean 'lambda'"):
        run(stages, "stages.recall.loss=lamda")
