"""Whether int8 would pay on a CPU: rankstack's own tokens and batches through ONNX Runtime, against its float32.

The other peer is sentence-transformers' own int8, through OpenVINO. Each side's MAP@25 is on the training queries.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer, export_static_quantized_openvino_model

from benchmarks.speed.encoders import BATCH_SIZES, side_texts, two_tower
from benchmarks.speed.race import SCORING, Side, fastest, race, timed
from benchmarks.speed.texts import ENCODER
from rankstack.backbones.batching import by_length, in_original_order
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
    samples = [[*queries[start::24], *items[start::24]] for start in range(4)]

    def tokens(texts):
        return head.embedder.tokenise([[Piece(text)] for text in texts], "query")

    def float32(texts):
        return head.embedder(tokens(texts), "query")

    openvino = partial(_openvino(queries[:CALIBRATION_TEXTS]).encode, convert_to_tensor=True)
    best = fastest(BATCH_SIZES, lambda size: openvino(samples[0], batch_size=size))
    through_onnx = _onnx(head.embedder.backbone)
    peers = {
        "rankstack's batches through ONNX Runtime, int8": lambda texts: through_onnx(tokens(texts)),
        f"sentence-transformers through OpenVINO, int8, batch {best}": partial(openvino, batch_size=best),
    }

    def metric(embed):
        scores = search_vectors(rows, embed(queries), embed(items), 1, DEPTH)
        return average_precision(rows, scores, DEPTH).mean()

    sides = {name: Side(None, timed(embed)) for name, embed in peers.items()}
    found = race(Side(head.embedder.backbone.model, timed(float32)), sides, samples, SCORING, tolerance=None)
    metrics = {name: metric(embed) for name, embed in peers.items()}
    return found | {"metric": metric(float32), "peer_metric": metrics[found["peer"]], "metrics": metrics}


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
