"""Estimate a penguin's weight from the raw table, with a cross-validated search among small MLPs.

Usage: python penguin_body_mass.py penguins-raw.csv model.safetensors
The data is from Gorman, Williams and Fraser, and Palmer Station LTER (CC0).
"""

import sys

import pandas as pd
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline

import mlfast
from mlfast.preprocessing import TablePreprocessor

penguins = pd.read_csv(sys.argv[1]).dropna(subset="Body Mass (g)")
table = penguins.filter(regex="Culmen|Flipper|Sex|Species")
kilograms = penguins["Body Mass (g)"] / 1000
train, test, train_kilograms, test_kilograms = train_test_split(table, kilograms, random_state=0)

# In a pipeline, the preprocessor is fitted anew in each fold, and never sees the rows held out.
network = mlfast.MLPRegressor(learning_rate_init=0.01, max_iter=1000, random_state=0)
pipeline = Pipeline([("table", TablePreprocessor()), ("mlp", network)])
grid = {"mlp__hidden_layer_sizes": [(8,), (32, 16)], "mlp__alpha": [0.01, 1.0]}
search = GridSearchCV(pipeline, grid, cv=5).fit(train, train_kilograms)
print(f"cross-validated R²: {search.best_score_:.3f}")

mlfast.save(search.best_estimator_, sys.argv[2])
predicted = mlfast.load(sys.argv[2]).predict(test)
print(f"mean error on unseen penguins, in kg: {mean_absolute_error(test_kilograms, predicted):.3f}")
