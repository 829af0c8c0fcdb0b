"""Draw a map of review sentences, in which those with a similar meaning lie together.

Usage: python review_map.py FOLDER PICTURE
The folder holds the Sentiment Labelled Sentences of Kotzias et al. (KDD 2015). The sentence encoder
is downloaded from Hugging Face on first use, and needs `pip install transformers`.
"""

import csv
import sys
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModel, AutoTokenizer

import mlfast
from mlfast import ops, plots

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

reviews = pd.concat(
    pd.read_csv(path, sep="\t", names=["text", "label"], quoting=csv.QUOTE_NONE).assign(
        site=path.name.split("_")[0]
    )
    for path in sorted(Path(sys.argv[1]).glob("*_labelled.txt"))
).drop_duplicates("text")
reviews = reviews.sort_values("text", key=lambda texts: texts.str.len())  # so batches need no pads
tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)


@torch.no_grad()
def encode(texts: pd.Series) -> torch.Tensor:
    """The mean of each sentence's token vectors, up to a factor that the cosine ignores."""
    tokens = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
    return (encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)


vectors = torch.cat([encode(reviews["text"][at : at + 64]) for at in range(0, len(reviews), 64)])
sites = torch.from_numpy(reviews["site"].factorize()[0])
is_new = torch.arange(len(reviews)) % 10 == 0

umap = mlfast.UMAP(metric="cosine").fit(vectors[~is_new])
points = torch.empty(len(reviews), 2)
points[~is_new], points[is_new] = umap.embedding_, umap.transform(vectors[is_new])
groups = reviews["site"] + reviews["label"].map({0: ", negative", 1: ", positive"})
plots.projection(points, groups).savefig(sys.argv[2], dpi=150)

by_meaning = sites[ops.nearest_neighbors(vectors, 10, metric="cosine")[1]] == sites[:, None]
on_the_map = sites[ops.nearest_neighbors(points, 10)[1]] == sites[:, None]
print(f"neighbours from the same site, by the encoder: {by_meaning.float().mean():.3f}")
print(f"on the map: {on_the_map[~is_new].float().mean():.3f}")
print(f"of the sentences placed afterwards: {on_the_map[is_new].float().mean():.3f}")
