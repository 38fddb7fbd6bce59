"""Learns scikit-learn's handwritten digits online: one step for each image, as it arrives.

    python examples/online.py

A layer's gradient is its input times its error. `Outer` takes those two vectors, so no gradient
matrix is ever made. Each image is predicted before it is learnt from, so the accuracy is on unseen
images.
"""

import time

import numpy as np
from sklearn.datasets import load_digits

import fastopt

rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)

hidden_weights = rng.normal(0, 64**-0.5, (64, 512)).astype(np.float32)
output_weights = rng.normal(0, 512**-0.5, (512, 10)).astype(np.float32)
opt = fastopt.Adagrad([hidden_weights, output_weights], lr=0.05, max_grad_norm=5.0)

right, seconds = [], []
for sample in rng.permutation(len(labels)):
    image, label = images[sample], labels[sample]
    hidden = np.maximum(image @ hidden_weights, 0)
    logits = hidden @ output_weights
    right.append(logits.argmax() == label)

    output_error = np.exp(logits - np.logaddexp.reduce(logits))
    output_error[label] -= 1
    hidden_error = output_weights @ output_error * (hidden > 0)
    start = time.perf_counter()
    opt.step([fastopt.Outer(image, hidden_error), fastopt.Outer(hidden, output_error)])
    seconds.append(time.perf_counter() - start)

for seen in range(300, len(right) + 300, 300):
    print(f"images {seen - 300:4} on: {np.mean(right[seen - 300 : seen]):.0%} right")
print(f"{np.median(seconds) * 1e6:.0f} µs for each step, clipping included")
