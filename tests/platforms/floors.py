"""Prints the requirements of a build and of the package, pinned to their floors."""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    requirements = declared["build-system"]["requires"] + declared["project"]["dependencies"]
    if unbounded := [x for x in requirements if ">=" not in x]:
        sys.exit(f"these have no floor: {unbounded}")
    print(*(x.replace(">=", "==") for x in requirements), sep="\n")
