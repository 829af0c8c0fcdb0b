"""Tell a penguin's species from its measurements, sex and island, starting from the raw table.

Usage: python penguin_species.py penguins-raw.csv
The data is from Gorman, Williams and Fraser, and Palmer Station LTER (CC0).
"""

import sys

import pandas as pd
import torch
from sklearn.model_selection import StratifiedKFold
from torch import nn

import mlfast
from mlfast.preprocessing import TablePreprocessor, missing_report

torch.manual_seed(0)
penguins = pd.read_csv(sys.argv[1])
table = penguins.filter(regex="Culmen|Flipper|Body Mass|Delta|Sex|Island")
labels, species = penguins["Species"].factorize()
print(f"missing values: {missing_report(table)['missing'].sum()}")

correct = 0
for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(table, labels):
    preprocessor = TablePreprocessor()  # a new one in each fold, which never sees the test rows
    x = preprocessor.fit_transform(table.iloc[train])
    trainer = mlfast.Trainer(nn.Linear(x.shape[1], len(species)), lr=0.05, progress=False)
    trainer.fit((x, labels[train]))
    predicted = trainer.predict(preprocessor.transform(table.iloc[test]))
    correct += (predicted.numpy() == labels[test]).sum()
print(f"cross-validated accuracy: {correct / len(table):.3f}")
