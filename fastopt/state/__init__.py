"""A parameter's state: which arrays it has, and how they are made, adopted and converted."""
