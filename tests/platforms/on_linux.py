"""`python on_linux.py PROGRAM ARGUMENT...`, under Wine, runs one of Linux's programs.

It lends Linux's cross compiler to a build by Windows' Python. Wine starts such a program, but
neither translates its paths nor waits for it.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def linux_spelling(argument: object) -> str:
    return str(argument).replace("Z:", "").replace("\\", "/")  # drive Z is Linux's root


def run(command: list[str]) -> int:
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        script = 'cd "$0/.."; "$@" > "$0/output" 2>&1; echo $? > "$0/new"; mv "$0/new" "$0/status"'
        Path(folder, "run").write_bytes(
            shlex.join(["sh", "-c", script, *map(linux_spelling, [folder, *command])]).encode()
        )
        subprocess.run(["start.exe", "/unix", "/bin/sh", linux_spelling(Path(folder, "run"))])
        while not Path(folder, "status").exists():
            time.sleep(0.02)
        sys.stdout.buffer.write(Path(folder, "output").read_bytes())
        return int(Path(folder, "status").read_text())


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
