"""The demo's small model: a network that tells three interleaved spirals apart."""

import itertools
from collections.abc import Sequence

import numpy as np

CLASSES = 3


def spirals(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Points in the plane, and the spiral that each belongs to."""
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 5 * radius + rng.normal(0, 0.25, count)
    points = 2 * radius * np.stack([np.cos(angle), np.sin(angle)])
    return points.T.astype(np.float32), labels


class Network:
    """Layers of tanh units under a softmax. `params` holds each layer's matrix and bias. A bias
    is a matrix of one row, so that Muon can take it too."""

    def __init__(self, widths: Sequence[int] = (2, 32, 32, CLASSES)) -> None:
        rng, self.params = np.random.default_rng(0), []
        for inputs, outputs in itertools.pairwise(widths):
            matrix = rng.normal(0, inputs**-0.5, (inputs, outputs))
            self.params += [matrix.astype(np.float32), np.zeros((1, outputs), np.float32)]

    def _forward(self, points: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Each layer's input, and the log-probabilities."""
        inputs = [points]
        for matrix, bias in zip(self.params[:-2:2], self.params[1:-2:2], strict=True):
            inputs.append(np.tanh(inputs[-1] @ matrix + bias))
        logits = inputs[-1] @ self.params[-2] + self.params[-1]
        return inputs, logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def accuracy(self, points: np.ndarray, labels: np.ndarray) -> float:
        return float(np.mean(self._forward(points)[1].argmax(axis=1) == labels))

    def loss_and_grads(
        self, points: np.ndarray, labels: np.ndarray
    ) -> tuple[float, list[np.ndarray]]:
        inputs, log_p = self._forward(points)
        wanted = np.eye(CLASSES, dtype=np.float32)[labels]
        error, grads = (np.exp(log_p) - wanted) / len(labels), list[np.ndarray]()
        for layer_input, matrix in zip(inputs[::-1], self.params[-2::-2], strict=True):
            grads[:0] = layer_input.T @ error, error.sum(axis=0, keepdims=True)
            error = error @ matrix.T * (1 - layer_input**2)
        return float(-np.sum(log_p * wanted) / len(labels)), grads
