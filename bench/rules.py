"""Each rule's state and time on four of GPT-2's layers, beside AdamW: `python -m bench.rules`."""

from functools import partial

import fastopt
from fastopt import rules

from .owned_state import medians, timed
from .work import Work, ours

SHAPES = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 4
RULES = {
    **{kind.__name__: kind() for kind in rules.BUILTIN},
    "SGD with momentum": rules.SGD(momentum=0.9),
    "Row-wise Adagrad": rules.Adagrad(rowwise=True),
    "Row-wise Adam": rules.Adam(rowwise=True),
}


def main() -> None:
    adamw = partial(timed, ours(Work(rules.AdamW(), SHAPES)).step)
    print("| Rule | State, bytes per weight | With int8 asked for | Time, in AdamW steps |")
    print("|---|---|---|---|")
    for name, rule in RULES.items():
        work = Work(rule, SHAPES)
        wide, narrow = (
            fastopt.Optimizer(work.weights(), rule, state_dtype=dtype).state_nbytes / work.size
            for dtype in (None, "int8")
        )
        own, unit = medians(partial(timed, ours(work).step), adamw)
        print(f"| {name} | {wide:.2g} | {narrow:.2g} | {own / unit:.2g} |", flush=True)


if __name__ == "__main__":
    main()
