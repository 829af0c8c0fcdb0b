"""Tell whether a sentence from a review is positive, starting from the raw text.

Usage: python review_sentiment.py FOLDER
The folder holds the Sentiment Labelled Sentences of Kotzias et al. (KDD 2015).
"""

import csv
import sys
from pathlib import Path

import pandas as pd
import torch
from sklearn.model_selection import train_test_split

import mlfast
from mlfast.preprocessing import TextDataset, WordTokenizer

torch.manual_seed(0)
reviews = pd.concat(
    pd.read_csv(path, sep="\t", names=["text", "label"], quoting=csv.QUOTE_NONE)
    for path in sorted(Path(sys.argv[1]).glob("*_labelled.txt"))
).drop_duplicates("text")  # or a test sentence could have been trained on
train, test = train_test_split(reviews, test_size=0.2, stratify=reviews["label"], random_state=0)

tokenizer = WordTokenizer().fit(train["text"])
model = mlfast.models.TextClassifier(tokenizer.vocab_size_, 2, pad_id=tokenizer.pad_id_)
trainer = mlfast.Trainer(model, lr=0.003, epochs=6, batch_size=50, progress=False)
trainer.fit(TextDataset(train["text"], train["label"], tokenizer=tokenizer))
scores = trainer.evaluate(TextDataset(test["text"], test["label"], tokenizer=tokenizer))
print(f"held-out accuracy: {scores['accuracy']:.3f}")
