"""An optimizer whose state is spread over MPI ranks. See docs/sharding.md."""

from .sharded import Sharded

__all__ = ["Sharded"]
