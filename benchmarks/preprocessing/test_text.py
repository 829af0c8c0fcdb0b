import os
import random
from pathlib import Path

import pytest
import sentencepiece
import torch

from benchmarks.race import OURS, race
from mlfast.kernels.garbage import garbage_collection_paused
from mlfast.preprocessing import SubwordTokenizer


@pytest.fixture(scope="module")
def reviews():
    if "MLFAST_DATA" not in os.environ:
        pytest.skip("set MLFAST_DATA to the folder that holds the review sentences")
    files = sorted(Path(os.environ["MLFAST_DATA"]).glob("sentiment/*_labelled.txt"))
    lines = [line for file in files for line in file.read_text("utf-8").split("\n") if line]
    return [line.rpartition("\t")[0] for line in lines]


def same_ids(ours, theirs):
    assert ours == [list(row) for row in theirs]


def test_subword_encoding(benchmark, reviews):
    tokenizer, shuffler = SubwordTokenizer(2000).fit(reviews), random.Random(0)
    words = [review.split() for review in reviews]
    texts = [" ".join(shuffler.sample(row, len(row))) for row in words * 100]
    theirs = sentencepiece.SentencePieceProcessor(
        model_proto=tokenizer.model_, num_threads=torch.get_num_threads()
    )
    encode = garbage_collection_paused()(theirs.encode)  # as ours does
    contenders = {
        OURS: lambda: tokenizer.encode(texts),
        "sentencepiece": lambda: encode(texts),
        "sentencepiece, to arrays": lambda: encode(texts, out_type="numpy"),
    }
    work = f"subword encoding, {len(texts):,} sentences"
    race(benchmark, "preprocessing text", work, contenders, same_ids, target=0.95)
