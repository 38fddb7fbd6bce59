"""Trains a NumPy network on scikit-learn's handwritten digits.

    python examples/digits.py [--checkpoint FILE] [--plot FILE]

With --checkpoint, stop it at any time and run it again: it goes on where it was.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import fastopt
from fastopt.schedules import Performance

parser = argparse.ArgumentParser(description="Train a NumPy network on handwritten digits.")
parser.add_argument("--checkpoint", metavar="FILE")
parser.add_argument("--plot", metavar="FILE")
arguments = parser.parse_args()

rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
train, validation, test = (
    (images[part], labels[part]) for part in np.split(rng.permutation(len(labels)), [1197, 1497])
)

params = {
    "hidden": rng.normal(0, 64**-0.5, (64, 128)).astype(np.float32),
    "hidden_bias": np.zeros(128, np.float32),
    "output": rng.normal(0, 128**-0.5, (128, 10)).astype(np.float32),
    "output_bias": np.zeros(10, np.float32),
}


def forward(x):
    """The hidden layer, and each digit's log-probability."""
    hidden = np.maximum(x @ params["hidden"] + params["hidden_bias"], 0)
    logits = hidden @ params["output"] + params["output_bias"]
    return hidden, logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def loss_and_grads(x, y):
    hidden, log_p = forward(x)
    wanted = np.eye(10, dtype=np.float32)[y]
    output_error = (np.exp(log_p) - wanted) / len(y)
    hidden_error = output_error @ params["output"].T * (hidden > 0)
    return -np.sum(log_p * wanted) / len(y), {
        "hidden": x.T @ hidden_error,
        "hidden_bias": hidden_error.sum(axis=0),
        "output": hidden.T @ output_error,
        "output_bias": output_error.sum(axis=0),
    }


history = fastopt.fit(
    fastopt.AdamW(params, lr=Performance(0.01)),
    loss_and_grads,
    train,
    epochs=40,
    batch_size=32,
    validate=lambda: loss_and_grads(*validation)[0],
    checkpoint=arguments.checkpoint,
)

print("epoch      rate  training  validation")
rows = zip(history.lr, history.loss, history.validation_loss, history.accepted, strict=True)
for epoch, (lr, loss, validation_loss, accepted) in enumerate(rows, 1):
    print(
        f"{epoch:5}{lr:10.5f}{loss:10.4f}{validation_loss:12.4f}{'' if accepted else '  rejected'}"
    )
print(f"test accuracy {np.mean(forward(test[0])[1].argmax(axis=1) == test[1]):.1%}")
if arguments.plot:
    history.plot(arguments.plot)
