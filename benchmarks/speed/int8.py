"""`backbone.engine=int8`, against sentence-transformers' own int8 through OpenVINO, and against rankstack's float32.

MAP@25 is on a sample of Eedi's training queries, and each int8's change from float32 has a paired 95% interval.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sentence_transformers import SentenceTransformer, export_static_quantized_openvino_model

from benchmarks.speed.encoders import side_texts, two_tower
from benchmarks.speed.race import SCORING, Side, at_best_batch, race, timed
from benchmarks.speed.rig import ENCODER, RIG
from rankstack.core.data import SIDES
from rankstack.core.metrics import average_precision
from rankstack.core.templates import Piece
from rankstack.reports.statistics import interval
from rankstack.stages.common.search import search_vectors
from rankstack.tasks.ai4code import AI4Code
from rankstack.tasks.eedi import DEPTH, Eedi

CALIBRATION_TEXTS, MEASURED_QUERIES = 64, 1000


def encode_with_mpnet(data):
    return encode(data, "sentence-transformers/all-mpnet-base-v2", texts_of_a_kind=25)


@torch.no_grad()
def encode(data, model=ENCODER, texts_of_a_kind=300):
    head, cells = two_tower(Eedi, model=model), two_tower(AI4Code, model=model)
    rows = data.eedi.data.select(data.eedi.data.sample(MEASURED_QUERIES))
    queries, items = (side_texts(head, rows, side, rows.table(side).index) for side in SIDES)
    markdown, code = (side_texts(cells, data.notebooks, side, data.notebooks.table(side).index) for side in SIDES)
    rng, kinds = np.random.default_rng(0), (queries, items, markdown, code)
    samples = [[kind[row] for kind in kinds for row in rng.choice(len(kind), texts_of_a_kind)] for _ in range(4)]

    def through_openvino(texts, size):
        return openvino.encode(texts, batch_size=size, convert_to_tensor=True)

    def precisions(side):
        scores = search_vectors(rows, side.work(queries)[1], side.work(items)[1], 1, DEPTH)
        return average_precision(rows, scores, DEPTH).to_numpy()

    def change(side):
        differences = precisions(side) - exact
        return differences.mean(), interval(differences, np.ones(len(exact)), rows.queries["group"].to_numpy())

    openvino = _openvino(model, queries[:CALIBRATION_TEXTS])
    ours, float32 = _side(two_tower(Eedi, model=model, engine="int8")), _side(head)
    converting, _ = ours.work(queries[:1])
    peers = at_best_batch("sentence-transformers, OpenVINO", None, through_openvino, samples[0], RIG.batch_sizes)
    found = race(ours, peers | {"rankstack, float32": float32}, samples, SCORING, tolerance=None)
    exact = precisions(float32)
    changes = {name: change(side) for name, side in {"rankstack": ours, **peers}.items()}
    return found | {"float32_metric": exact.mean(), "changes": changes, "seconds_to_convert": converting}


def _side(head):
    embedder = head.eval().embedder
    return Side(None, timed(lambda texts: embedder(embedder.tokenise([[Piece(text)] for text in texts], "query"))))


def _openvino(name, calibration):
    with tempfile.TemporaryDirectory() as folder:
        (texts := Path(folder, "texts")).mkdir()
        pd.DataFrame({"text": calibration}).to_parquet(texts / "train.parquet")
        model = SentenceTransformer(name, backend="openvino")
        model.save(saved := f"{folder}/model")
        export_static_quantized_openvino_model(model, None, saved, str(texts), "default", "train", "text")
        file = {"file_name": "openvino/openvino_model_qint8_quantized.xml"}
        return SentenceTransformer(saved, backend="openvino", model_kwargs=file)
