"""fastopt.mpi on ranks of this machine. The checks themselves are in mpi_ranks.py."""

import sys
import sysconfig
from pathlib import Path

import pytest
from rank_checks import assert_passed, launch, names_in

from fastopt.mpi.lanes import WHOLE, cut

SCRIPT = Path(__file__).with_name("mpi_ranks.py")
MPIEXEC = Path(sysconfig.get_path("scripts"), "mpiexec")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    command = [MPIEXEC, "-hosts", "127.0.0.1", "-n", 3, sys.executable, "-m", "mpi4py", SCRIPT]
    return folder, launch([*command, folder])


@pytest.mark.parametrize("name", names_in(SCRIPT))
def test_on_one_two_and_three_ranks(finished, name):
    folder, output = finished
    for ranks in (3, 2, 1):
        assert_passed(name, folder / f"{ranks} ranks", ranks, output)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 64])
def test_shares_cover_everything_once_and_start_on_units(ranks):
    sizes, units = [1000, 0, 1, 29 * 37, 128, 5000], [128, 128, 128, 29, 128, 128]
    shares = cut(sizes, units, ranks)
    for size, unit, pieces in zip(sizes, units, zip(*shares, strict=True), strict=True):
        assert [index for piece in pieces for index in piece] == list(range(size))
        assert all(piece.start % unit == 0 for piece in pieces if piece)
    assert max(sum(map(len, share)) for share in shares) <= sum(sizes) / ranks + 129


def test_whole_tensors_go_to_one_rank_and_the_rest_levels_the_shares():
    sizes, units = [300, 900, 5000, 800, 400], [WHOLE, WHOLE, 1, WHOLE, WHOLE]
    shares = cut(sizes, units, 4)
    for param in (0, 1, 3, 4):
        assert sorted(len(share[param]) for share in shares) == [0, 0, 0, sizes[param]]
    assert [sum(map(len, share)) for share in shares] == [1850] * 4
