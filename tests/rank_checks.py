"""Starting ranks is slow, so a script's `check_` functions all run in one start.

Each rank writes down how each check went, and a test per check reads that.
"""

import json
import os
import re
import signal
import subprocess
import traceback
from pathlib import Path

PATIENCE = 400  # seconds, after which the ranks count as hung


def names_in(script):
    return re.findall(r"^def check_(\w+)", Path(script).read_text(), re.MULTILINE)


def report(namespace, path, *arguments):
    """A failure ends this rank, and the launcher then ends the others, which may be waiting."""
    outcomes = {}
    for name in names_in(namespace["__file__"]):
        try:
            namespace[f"check_{name}"](*arguments)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise
        finally:
            path.write_text(json.dumps(outcomes))


def launch(command, **environment):
    """The launcher's output. It and its ranks are ended if they hang."""
    with subprocess.Popen(
        list(map(str, command)),
        env={
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])),
            **environment,
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            return process.communicate(timeout=PATIENCE)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise


def assert_passed(name, folder, ranks, output):
    paths = [folder / f"rank {rank}.json" for rank in range(ranks)]
    outcomes = [json.loads(x.read_text() or "{}").get(name) if x.exists() else None for x in paths]
    assert outcomes == ["passed"] * ranks, "\n".join(filter(None, outcomes)) or output
