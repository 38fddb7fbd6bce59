"""The engine, and its fronts for arrays: `Optimizer` and `update`."""
