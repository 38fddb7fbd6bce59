"""Runs the build tools and programs that the embedding and install tests need."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def attempt(*command, cwd=None, stdin=None, **environment):
    return subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        input=stdin,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
    )


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args}\n{done.stdout}\n{done.stderr}"
    return done.stdout
