"""Checkpoints, fit and the command line, on arrays in a CUDA device's memory."""

import numpy as np
import pytest
import torch
from table import each, normal

import fastopt
from fastopt.checkpoint import tensorfile
from fastopt.cli import main
from fastopt.schedules import Performance

pytestmark = pytest.mark.gpu

OPTIONS = {"wide": {"ema_decay": 0.9}, "int8": {"state_dtype": "int8"}}


def on(device, shape, seed=0):
    return torch.from_numpy(normal(shape, seed=seed)).to(device, torch.bfloat16)


@each("options", OPTIONS)
def test_a_checkpoint_moves_to_the_host_and_back(tmp_path, options, monkeypatch):
    monkeypatch.setattr(tensorfile, "PIECE_BYTES", 100)
    first, host, second = (
        fastopt.Adam(on(device, (40, 9), seed).T, **options)
        for seed, device in enumerate(("cuda", "cpu", "cuda"))
    )
    first.step(on("cuda", (9, 40)))
    for writer, reader in ((first, host), (host, second)):
        writer.save(tmp_path / "run")
        reader.load(tmp_path / "run")
    for opt in (first, second):
        opt.step(on("cuda", (9, 40), seed=5))
    assert np.array_equal(first.read_master(), second.read_master())


def test_fit_with_chunks_lookahead_and_a_rejection_agrees_with_the_host():
    def trained(device):
        weights, x = torch.zeros(4, device=device), torch.from_numpy(normal((20, 4))).to(device)

        def loss_and_grads(x):
            error = x @ weights - 1
            return error.square().mean() / 2, error @ x / len(x)

        opt = fastopt.SGD(weights, lr=Performance(0.1), momentum=0.9)
        options = {"batch_size": 8, "chunk_size": 3, "lookahead": True}
        validate = iter([3.0, 2.0, 2.5, 1.0]).__next__
        fastopt.fit(opt, loss_and_grads, x, epochs=3, validate=validate, **options)
        return weights.cpu()

    np.testing.assert_allclose(trained("cuda"), trained("cpu"), atol=1e-6)


def test_check_passes():
    assert main(["check", "--backend", "cuda", "--rule", "Lion"]) == 0
