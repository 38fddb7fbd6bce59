"""Views of torch's tensors that are reused between steps, since making one takes microseconds."""

import sys
from typing import Any

import numpy as np

from .gradients import is_source
from .memory import array_at
from .views import as_view

_MOST_VIEWS = 2**15
_views: dict[tuple[Any, ...], np.ndarray] = {}


def _place_of(item: Any) -> tuple[Any, ...] | None:
    """For a plain tensor on the host: its address, and all else that decides its view."""
    torch, kind = sys.modules.get("torch"), type(item)
    if not (torch and (kind is torch.Tensor or kind is torch.nn.Parameter) and item.is_cpu):
        return None
    try:
        room = item.untyped_storage().nbytes(), item.storage_offset()
        return item.data_ptr(), item.shape, item.stride(), item.dtype, item.is_neg(), room
    except RuntimeError:  # it is sparse or nested
        return None


def borrowed(item: Any) -> Any:
    """A view of another library's array, which a plan's fast check can then judge. Anything else
    comes back as it is. A tensor that lies where one lay before gets the very same view, which
    does not keep its memory alive: as with the glue's pointers, the tensor must do that."""
    if item is None or type(item) is np.ndarray:
        return item
    if (place := _place_of(item)) is None:
        return item if is_source(item) else as_view(item)
    if (known := _views.get(place)) is not None:
        return known
    if (view := as_view(item)) is not item and _place_of(item) == place:  # no thread moved it
        if len(_views) >= _MOST_VIEWS:
            _views.clear()
        view = _views[place] = array_at(place[0], view.shape, view.strides, view.dtype)
    return view
