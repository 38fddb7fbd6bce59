"""The forms in which a gradient may come, other than a dense array."""

import sys
from typing import Any


class Rows:
    """The gradient of some rows of a parameter: `values[i]` belongs to `param[indices[i]]`.

    Indices are integers in any order and of any shape. Duplicates are summed. Only these rows,
    and their state, are updated.

    With `offsets` the rows come in bags: all of `indices[offsets[b]:offsets[b + 1]]` get
    `values[b]`. `weights` has a factor for each index.
    """

    __slots__ = ("indices", "offsets", "values", "weights")

    def __init__(self, indices: Any, values: Any, offsets: Any = None, weights: Any = None) -> None:
        self.indices, self.values, self.offsets, self.weights = indices, values, offsets, weights

    def __repr__(self) -> str:
        named = {"offsets": self.offsets, "weights": self.weights}
        rest = "".join(f", {name}={x!r}" for name, x in named.items() if x is not None)
        return f"Rows({self.indices!r}, {self.values!r}{rest})"

    def sides(self) -> dict[str, Any]:
        """The arrays that kernels read beside `values`, by their names in a fastopt_param."""
        sides = {"rows": self.indices}
        if self.offsets is not None:
            sides["offsets"] = self.offsets
        if self.weights is not None:
            sides["row_weights"] = self.weights
        return sides


class Masked:
    """A dense gradient, of which only the rows where `mask` is true are read and updated."""

    __slots__ = ("grad", "mask")

    def __init__(self, mask: Any, grad: Any) -> None:
        self.mask, self.grad = mask, grad

    def __repr__(self) -> str:
        return f"Masked({self.mask!r}, {self.grad!r})"

    @property
    def values(self) -> Any:
        return self.grad

    def sides(self) -> dict[str, Any]:
        return {"mask": self.mask}


class Outer:
    """The gradient `left.T @ right` of a matrix, which is never multiplied out as a whole.

    The factors have the shapes (batch, rows) and (batch, columns), or are two vectors.
    """

    __slots__ = ("left", "right")

    def __init__(self, left: Any, right: Any) -> None:
        self.left, self.right = left, right

    def __repr__(self) -> str:
        return f"Outer({self.left!r}, {self.right!r})"

    @property
    def values(self) -> Any:
        return self.right

    def sides(self) -> dict[str, Any]:
        return {"left": self.left}


Source = Rows | Masked | Outer


def is_scipy(grad: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(grad)


def is_source(grad: Any) -> bool:
    """Whether it is a gradient in any form but a dense array."""
    return isinstance(grad, Source) or is_scipy(grad)


def stored(grad: Any) -> Any:
    """The array that kernels read as the gradient. Its library and device are the gradient's."""
    return grad.values if isinstance(grad, Source) else grad
