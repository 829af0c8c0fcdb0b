"""Teach a pretrained ResNet-18 to read digits, and then serve it frozen.

Usage: python fine_tune_and_serve.py
It needs timm, which downloads the weights of Wightman, Touvron and Jégou's "ResNet strikes back".
"""

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import mlfast
from mlfast.models import transfer

torch.manual_seed(0)
digits = load_digits()
small = torch.from_numpy(digits.images).float()[:, None] / 4 - 2
images = F.interpolate(small, 32, mode="bilinear").expand(-1, 3, -1, -1)
names = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
train, _, test = mlfast.split((images, names[digits.target]), validation=0, test=0.6)

model = transfer(timm.create_model("resnet18.a1_in1k", pretrained=True), n_classes=10).unfreeze()
trainer = mlfast.Trainer(model, epochs=3, batch_size=32, progress=False)
trainer.fit(train)
print(f"accuracy: {trainer.evaluate(test)['accuracy']:.3f}")

resnet = (
    model.unwrap()
)  # timm's own class: `create_model(..., num_classes=10)` loads its state_dict
served = mlfast.freeze(resnet)
predicted = np.array(resnet.classes_)[served(test[0]).argmax(1)]
print(f"accuracy when served: {(predicted == test[1]).mean():.3f}")
