"""Compares one real step with the reference's: the norm, the verdict, and then span by span."""

import math
import random
from collections.abc import Sequence
from functools import partial

import numpy as np

from fastopt.backends.plan import Plan
from fastopt.backends.reference import step
from fastopt.backends.reference.pieces import Piece, Pieces
from fastopt.backends.spans import Extras, Outcome, Span
from fastopt.formats.dtypes import BLOCK, FLOAT32, FLOAT64

from .judge import NORM_TOLERANCE, Judge, agree
from .orthogonal import MuonJudge
from .statistics import SumsJudge

SAMPLES = 4  # blocks or rows that "sample" compares in each step

_sampler = random.Random()  # its own, to leave the host's random state alone


def _sample(spans: Sequence[Span]) -> dict[int, list[Piece]]:
    """By each span's position."""
    choices = [Pieces(span, BLOCK) for span in spans]
    if not any(choices):
        return {}
    found: dict[int, list[Piece]] = {}
    for n, at in enumerate(_sampler.choices(range(len(spans)), list(map(len, choices)), k=SAMPLES)):
        if not spans[at].rule.orthogonalises:
            # Tails are where kernels go wrong, so the first sample is always a last piece.
            number = _sampler.randrange(len(choices[at])) if n else len(choices[at]) - 1
            found.setdefault(at, []).append(choices[at][number])
        elif not any(spans[other].rule.orthogonalises for other in found):
            found[at] = list(Pieces(spans[at]))  # only a whole matrix can be judged, which is slow
    return found


def _norm_coarseness(span: Span) -> float:
    """The norm sums duplicates in the gradient's arithmetic, which may be the narrower one."""
    narrower = span.is_sparse and span.grad.dtype != span.weights.dtype == FLOAT64  # type: ignore[union-attr]
    return float(np.finfo(FLOAT32).eps / np.finfo(FLOAT64).eps) if narrower else 1.0


class Check:
    """Copies what a step will read, so that `compare` can judge the step afterwards."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        spans: Sequence[Span],
        extras: Extras,
        backend: str,
        full: bool,
        copies: int = 1,
        whole: bool = True,
    ) -> None:
        """The step may be on several `copies` of these spans, which all count in its norm. A
        tensor's statistics are judged under `full`, unless the spans are not `whole` but shards."""
        self._spans, self._extras, self._full, self._copies = spans, extras, full, copies
        chosen = dict(enumerate(map(list, map(Pieces, spans)))) if full else _sample(spans)
        self._whole_step = Judge(spans[0], [], extras, backend)
        self._judges: dict[int, Judge] = {}
        for at, pieces in chosen.items():
            rule, arguments = spans[at].rule, (spans[at], pieces, extras, backend)
            if pieces and rule.sums_tensor:
                self._judges[at] = SumsJudge(*arguments, has_all=full and whole)
            elif pieces:
                self._judges[at] = (MuonJudge if rule.orthogonalises else Judge)(*arguments)

    def watch(self, plan: Plan) -> None:
        """Call it before the step, if any span follows Muon."""
        matrices = {at: x for at, x in self._judges.items() if isinstance(x, MuonJudge)}
        kept = plan.watch(matrices)
        for at, judge in matrices.items():
            judge.result = partial(kept.__getitem__, at)

    @np.errstate(all="ignore")
    def compare(self, outcome: Outcome) -> None:
        _, norm, applied, culprit = outcome
        if self._extras.needs_norm:
            self._compare_norm(norm)
        refused = step.is_refused(norm, self._extras, self._spans)
        self._whole_step.require("the verdict 'applied'", applied, not refused)
        clip = step.clip_factor(norm, self._extras)
        for judge in self._judges.values():
            if judge.compare(applied, clip):
                judge.require("the report of a bad gradient", culprit is not None, True)

    def _compare_norm(self, norm: float | None) -> None:
        given, scale = self._extras.squared_norm, self._extras.grad_scale or 1
        if given is None and not self._full:
            return
        before = [own for judge in self._judges.values() for own in judge.before] * self._copies
        expected = step.norm_of(x.value for *_, x in before) if given is None else math.sqrt(given)
        radius = step.norm_of(x.radius * _norm_coarseness(piece.span) for piece, _, x in before)
        expected /= scale
        budget = NORM_TOLERANCE * expected + radius / scale + np.finfo(FLOAT64).tiny
        if norm is None or not agree(norm, expected, budget):
            self._whole_step.fail("the gradient norm", norm, expected)
