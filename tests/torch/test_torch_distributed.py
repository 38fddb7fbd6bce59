"""fastopt.torch on gloo ranks of this machine. The checks themselves are in torch_ranks.py."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rank_checks import assert_passed, launch, names_in

SCRIPT = Path(__file__).with_name("torch_ranks.py")


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def finished(request, tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("gloo"), request.param
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))

    def start(rank):
        return launch([sys.executable, SCRIPT, folder, rank, ranks], GLOO_SOCKET_IFNAME=loopback)

    with ThreadPoolExecutor(ranks) as pool:
        return folder, ranks, "\n".join(pool.map(start, range(ranks)))


@pytest.mark.parametrize("name", names_in(SCRIPT))
def test_on_gloo(finished, name):
    assert_passed(name, *finished)
