"""Notebooks of about the competition's shape, and a catalogue of a million items, out of made-up words."""

import json
import string

import numpy as np
import pandas as pd

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = 50_000
# Log-normal, by mean and spread. The competition's notebooks have about 30 code and 16 markdown cells.
CODE_CELLS, MARKDOWN_CELLS, CODE_WORDS, MARKDOWN_WORDS = (30, 0.8), (15.5, 0.9), (35, 1.0), (25, 1.1)
MOST_CELLS = 500
SHARED_WORDS = 2  # that a markdown cell takes from the code after it, so that there is something to learn


class Generator:
    def __init__(self):
        self.rng = rng = np.random.default_rng(0)
        words = np.array(["".join(rng.choice(list(string.ascii_lowercase), rng.integers(2, 10))) for _ in range(WORDS)])
        chances = 1 / np.arange(1, WORDS + 1)  # Zipf's law
        self.stream = words.astype(object)[rng.choice(WORDS, 5_000_000, p=chances / chances.sum())].tolist()

    def sizes(self, shape, count):
        mean, spread = shape
        return np.ceil(self.rng.lognormal(np.log(mean - 0.5) - spread**2 / 2, spread, count)).astype(int)

    def texts(self, sizes):
        starts = self.rng.integers(0, len(self.stream) - sizes)
        return [self.stream[start : start + size] for start, size in zip(starts, sizes, strict=True)]

    def notebook(self, counts=None):
        """Its JSON, and its true order. `counts` are of its code and markdown cells."""
        counts = counts or [min(self.sizes(shape, 1)[0], MOST_CELLS) for shape in (CODE_CELLS, MARKDOWN_CELLS)]
        code, markdown = (
            self.texts(self.sizes(CODE_WORDS, counts[0])),
            self.texts(self.sizes(MARKDOWN_WORDS, counts[1])),
        )
        following = self.rng.integers(0, len(code), len(markdown))
        markdown = [words + code[cell][:SHARED_WORDS] for words, cell in zip(markdown, following, strict=True)]
        ids = [f"{number:08x}" for number in self.rng.choice(2**32, sum(counts), replace=False)]
        cells = {
            "cell_type": dict(zip(ids, ["code"] * len(code) + ["markdown"] * len(markdown), strict=True)),
            "source": dict(zip(ids, map(" ".join, code + markdown), strict=True)),
        }
        order = np.argsort(np.r_[np.arange(len(code)), following - 0.5], kind="stable")
        return json.dumps(cells), " ".join(ids[cell] for cell in order)


def write_notebooks(folder, train, test, first=None):
    """The first notebook of each part has the `first` counts of cells."""
    writer, rows = Generator(), []
    for part, count in (("train", train), ("test", test)):
        (folder / part).mkdir(parents=True)
        for nth in range(count):
            name, (text, order) = writer.rng.bytes(7).hex(), writer.notebook(None if nth else first)
            (folder / part / f"{name}.json").write_text(text)
            rows.append({"id": name, "cell_order": order, "ancestor_id": name})
    _write_encoder(folder / "encoder", writer.stream[:200_000])
    table = pd.DataFrame(rows[:train])
    table[["id", "cell_order"]].to_csv(folder / "train_orders.csv", index=False)
    table[["id", "ancestor_id"]].to_csv(folder / "train_ancestors.csv", index=False)


def _write_encoder(folder, words):
    """As wide as BERT-base, with no layers, and a small vocabulary that makes about two tokens of a word."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM).train_new_from_iterator([words], 2000)
    tokenizer.model_max_length = 4096
    tokenizer.save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=0, max_position_embeddings=4096)
    transformers.AutoModel.from_config(config).save_pretrained(folder)


def write_catalogue(folder, items, queries, words=6):
    """For the retrieval task, with an encoder of no layers: vectors as wide as MiniLM's, at next to no cost."""
    import transformers

    writer = Generator()
    folder.mkdir(parents=True)
    catalogue = pd.DataFrame({"id": range(items), "text": map(" ".join, writer.texts(np.full(items, words)))})
    catalogue.to_parquet(folder / "items.parquet")
    asked = catalogue.sample(2 * queries, random_state=0)
    asked.to_parquet(folder / "queries.parquet")
    pd.DataFrame({"query_id": asked["id"], "item_id": asked["id"]})[:queries].to_parquet(folder / "labels.parquet")
    config = transformers.AutoConfig.from_pretrained(MINILM, num_hidden_layers=0)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "encoder")
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder / "encoder")
