"""Writes the optimizer classes, which are made from the list of rules, out for editors."""

import inspect
import re
import textwrap
from pathlib import Path

from fastopt.optim import classes
from fastopt.torch import classes as torch_classes

HEADER = "# Written by `make stubs` from the rules' declarations. Do not edit.\n"
IMPORTS = {
    classes: "from collections.abc import Callable\nfrom typing import Any\n",
    torch_classes: "from collections.abc import Iterable\nfrom typing import Any\n\n"
    "from torch import Tensor\n",
}


def argument(parameter):
    """With unbreakable spaces, so that lines end between arguments."""
    return re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])", "", str(parameter)).replace(" ", "\xa0")


def class_text(cls):
    arguments = list(inspect.signature(cls).parameters.values())
    parts = ["self", *map(argument, arguments)]
    parts.insert(1 + sum(x.kind != x.KEYWORD_ONLY for x in arguments), "*")
    lines = textwrap.wrap(", ".join(parts), 92, break_long_words=False)
    doc = textwrap.indent(inspect.getdoc(cls), "    ").lstrip()
    base = "optimizer.Optimizer" if cls.__name__ == "Optimizer" else "Optimizer"
    init = "\n        ".join(["    def __init__(", *lines]).replace("\xa0", " ")
    return f'class {cls.__name__}({base}):\n    """{doc}"""\n{init}\n    ) -> None: ...\n'


def texts():
    return {
        Path(module.__file__).with_suffix(".pyi"): "\n".join(
            [
                HEADER + imports,
                "from fastopt.rules import Rule\n\nfrom . import optimizer\n",
                textwrap.fill(f"__all__ = {module.__all__}", 100, subsequent_indent="    ") + "\n",
                *(class_text(getattr(module, name)) for name in module.__all__),
            ]
        )
        for module, imports in IMPORTS.items()
    }


if __name__ == "__main__":
    for path, text in texts().items():
        path.write_text(text)
