"""Whether int8 would pay on a CPU: rankstack's own tokens and batches through ONNX Runtime, against its float32.

The other peer is sentence-transformers' own int8, through OpenVINO. Each side's MAP@25 is on the training queries.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer, export_static_quantized_openvino_model

from benchmarks.speed.encoders import side_texts, two_tower
from benchmarks.speed.race import SCORING, Side, at_best_batch, race, timed
from benchmarks.speed.rig import ENCODER, RIG
from rankstack.backbones.batching import by_length, in_original_order
from rankstack.comparing.statistics import interval
from rankstack.core.data import SIDES
from rankstack.core.metrics import average_precision
from rankstack.core.templates import Piece
from rankstack.stages.search import search_vectors
from rankstack.tasks.eedi import DEPTH, Eedi

DYNAMIC_INT8 = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
CALIBRATION_TEXTS = 64


@torch.no_grad()
def encode(data):
    head, rows = two_tower(Eedi).eval(), data.eedi.data
    queries, items = (side_texts(head, rows, side, rows.table(side).index) for side in SIDES)
    samples = [[*queries[start::8], *items[start::8]] for start in range(4)]

    def tokens(texts):
        return head.embedder.tokenise([[Piece(text)] for text in texts], "query")

    def float32(texts):
        return head.embedder(tokens(texts))

    openvino, onnx = _openvino(queries[:CALIBRATION_TEXTS]), _onnx(head.embedder.backbone)

    def through_openvino(texts, size):
        return openvino.encode(texts, batch_size=size, convert_to_tensor=True)

    def precisions(side):
        scores = search_vectors(rows, side.work(queries)[1], side.work(items)[1], 1, DEPTH)
        return average_precision(rows, scores, DEPTH).to_numpy()

    ours = Side(head.embedder.backbone.model, timed(float32))
    peers = at_best_batch("sentence-transformers, OpenVINO", None, through_openvino, samples[0], RIG.batch_sizes)
    peers["rankstack's batches, ONNX Runtime"] = Side(None, timed(lambda texts: onnx(tokens(texts))))
    found = race(ours, peers, samples, SCORING, tolerance=None)
    exact, rounded = precisions(ours), {name: precisions(side) for name, side in peers.items()}
    groups, weights = rows.queries["group"].to_numpy(), np.ones(len(exact))
    return found | {
        "metric": exact.mean(),
        "peer_metric": rounded[found["peer"]].mean(),
        "changes": {
            name: (np.mean(each - exact), interval(each - exact, weights, groups)) for name, each in rounded.items()
        },
    }


def _onnx(backbone):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(*DYNAMIC_INT8), options)

    def embed(sequences):
        groups, vectors = by_length([len(each.ids) for each in sequences], 1024, 64), []
        for group in groups:
            inputs = {name: ids.numpy() for name, ids in backbone.inputs([sequences[row] for row in group]).items()}
            (states,) = session.run(None, inputs | {"token_type_ids": np.zeros_like(inputs["input_ids"])})
            vectors.append(torch.from_numpy(inputs["attention_mask"][:, None].astype(np.float32) @ states)[:, 0])
        return torch.nn.functional.normalize(in_original_order(vectors, groups))

    return embed


def _openvino(calibration):
    with tempfile.TemporaryDirectory() as folder:
        (texts := Path(folder, "texts")).mkdir()
        pd.DataFrame({"text": calibration}).to_parquet(texts / "train.parquet")
        model = SentenceTransformer(ENCODER, backend="openvino")
        model.save(saved := f"{folder}/model")
        export_static_quantized_openvino_model(model, None, saved, str(texts), "default", "train", "text")
        file = {"file_name": "openvino/openvino_model_qint8_quantized.xml"}
        return SentenceTransformer(saved, backend="openvino", model_kwargs=file)
