"""Runs the device tests in Numba's simulator, which must be chosen before Numba is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from systems import needs_numba_cuda

FILES = sorted(Path(__file__).parent.glob("test_device_*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@needs_numba_cuda
def test_passes_in_the_simulator(path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", path]
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
