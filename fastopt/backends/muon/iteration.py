"""The Newton-Schulz iteration, in as few products as its precision allows.

A step multiplies X by Z = aI + bR + cR², where R = XXᵀ is square on the shorter side. For an oblong
X it is cheaper to take several steps on the small matrices alone, with Q ← ZQ and R ← ZRZ, and to
multiply X by Q once. That is the Gram form. A run of one step is the plain iteration.
"""

from collections.abc import Sequence
from functools import lru_cache

from fastopt.arrays.memory import HOST
from fastopt.rules.muon import Triple

from .libraries import Library, Matrices

GRAM_FROM = 1.5  # the ratio of the sides above which the Gram form has less arithmetic
NARROW_GRAM_FROM = 128  # in 16 bits, a shorter side averages too few of its rounding errors
# A run multiplies small singular values by the product of its a, and R's rounding errors by the
# square of that. So its gain has a limit: one for the last run, and one for the others, after which
# a singular value that has overshot would diverge. By default, 16 bits restart after step 2.
NARROW_GAINS, WIDE_GAINS = (50, 15), (500, 500)
BAND = 192  # rows of a symmetric product that are computed at once, on the host


@lru_cache
def runs_of(triples: tuple[Triple, ...], most_gains: tuple[float, float]) -> list[list[Triple]]:
    """The steps, cut into runs."""
    runs: list[list[Triple]] = []
    gain = 0.0
    for triple in reversed(triples):
        gain *= (own := max(abs(triple[0]), 1))
        if not 0 < gain <= most_gains[len(runs) > 1]:
            runs.insert(0, [])
            gain = own
        runs[0].insert(0, triple)
    return runs


def _transposed(x: Matrices) -> Matrices:
    return x.swapaxes(-1, -2)


class Iteration:
    """Orthogonalises a matrix, or a stack of them, in arrays that it is given once."""

    def __init__(
        self, library: Library, result: Matrices, spare: Matrices, squares: Sequence[Matrices]
    ) -> None:
        """`spare` is like `result`. The four `squares` have the length of their shorter side."""
        self._library, self._pair, self._squares = library, (result, spare), squares
        rows, columns = result.shape[-2:]
        side = min(rows, columns)
        self._is_tall = rows > columns
        self._is_narrow = narrow = result.itemsize == 2
        self._most_gains = NARROW_GAINS if narrow else WIDE_GAINS
        if max(rows, columns) <= GRAM_FROM * side or (narrow and side < NARROW_GRAM_FROM):
            self._most_gains = 0, 0
        count = max(side // BAND, 1) if library.memory is HOST and result.ndim == 2 else 1
        height = -(-side // (16 * min(count, 8))) * 16
        self._bands = [slice(top, top + height) for top in range(0, side, height)]

    def run(self, start: Matrices, factors: Matrices, triples: tuple[Triple, ...]) -> None:
        """Iterate on `start * factors`, into `result`. `start` is lost, and may be `spare`."""
        runs = runs_of(triples, self._most_gains)
        x, other = self._pair[::-1] if len(runs) % 2 else self._pair
        self._library.scale(x, start, factors)
        for run in runs:
            q, a = self._factor_for(x, run)
            operands = (x, _transposed(q)) if self._is_tall else (q, x)
            self._library.product(other, *operands, 1, a, x)
            x, other = other, x

    def _factor_for(self, x: Matrices, run: list[Triple]) -> tuple[Matrices, float]:
        """Q and a, such that the run takes X to QX + aX."""
        library, (r, z, q, spare) = self._library, self._squares
        wide = _transposed(x) if self._is_tall else x
        self._symmetric(r, wide, _transposed(wide))
        for step, (a, b, c) in enumerate(run):
            self._symmetric(z, r, r, c, b, r)
            if not self._is_narrow:  # where adding a to the diagonal would round away the rest
                library.add_identity(z, a)
                a = 0
            if len(run) == 1:
                return z, a
            if step == 0:
                q[...] = z
                library.add_identity(q, a)
            else:
                # Rounding leaves ZQ unsymmetric, and its transpose is a far worse factor for X.
                library.product(spare, z, q, 1, a, q)
                q, spare = spare, q
            if step + 1 < len(run):
                self._symmetric(spare, r, z, 1, a, r)
                self._symmetric(r, z, spare, 1, a, spare)
        return q, 0

    def _symmetric(
        self,
        out: Matrices,
        x: Matrices,
        y: Matrices,
        alpha: float = 1,
        beta: float = 0,
        z: Matrices = None,
    ) -> None:
        """out = αxy + βz, which is known to be symmetric: its lower part is copied."""
        if len(self._bands) == 1:
            return self._library.product(out, x, y, alpha, beta, z)
        for band in self._bands:
            right, below = slice(band.start, None), slice(band.stop, None)
            added = z[band, right] if beta else None
            self._library.product(out[band, right], x[band], y[:, right], alpha, beta, added)
            out[below, band] = out[band, below].T
