"""The `fastopt` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from fastopt import __version__
from fastopt.errors import BackendUnavailableError, VerificationError

from . import check, demo, info

_COMMANDS = {"info": info, "check": check, "demo": demo}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "fastopt", description="Fast, verified gradient-descent update kernels."
    )
    parser.add_argument("--version", action="version", version=f"fastopt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except (BackendUnavailableError, VerificationError, ImportError, OSError, ValueError) as error:
        print(f"fastopt {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
