"""The caller's memory: views, layouts, overlap, containers, and the forms of a gradient."""
