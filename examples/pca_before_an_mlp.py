"""Make a fitted PCA the first layer of a classifier, so that the two are saved and used as one."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import mlfast

torch.manual_seed(0)
x_train, x_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

pca = mlfast.PCA(0.95, whiten=True).fit(x_train)
model = nn.Sequential(
    pca.to_module(), mlfast.nn.LinearReLU(pca.n_components_, 128), nn.Linear(128, 10)
)
trainer = mlfast.Trainer(model, lr=0.01, progress=False)
trainer.fit((x_train, y_train))
print(f"test accuracy: {trainer.evaluate((x_test, y_test))['accuracy']:.3f}")
