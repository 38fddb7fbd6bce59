"""fastopt.torch on gloo ranks of this machine. The checks themselves are in the two scripts."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rank_checks import assert_passed, launch, names_in

TORCH, DEEPSPEED = (Path(__file__).with_name(f"{x}_ranks.py") for x in ("torch", "deepspeed"))


def run(script, folder, ranks, **environment):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))

    def start(rank):
        command = [sys.executable, script, folder, rank, ranks]
        return launch(command, GLOO_SOCKET_IFNAME=loopback, **environment)

    with ThreadPoolExecutor(ranks) as pool:
        return folder, ranks, "\n".join(pool.map(start, range(ranks)))


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def finished(request, tmp_path_factory):
    return run(TORCH, tmp_path_factory.mktemp("gloo"), request.param)


@pytest.fixture(scope="module")
def finished_deepspeed(tmp_path_factory):
    return run(DEEPSPEED, tmp_path_factory.mktemp("deepspeed"), 2, DS_ACCELERATOR="cpu")


@pytest.mark.parametrize("name", names_in(TORCH))
def test_on_gloo(finished, name):
    assert_passed(name, *finished)


@pytest.mark.slow
@pytest.mark.parametrize("name", names_in(DEEPSPEED))
def test_under_deepspeed(finished_deepspeed, name):
    assert_passed(name, *finished_deepspeed)
