"""An optimizer's weights and state as one file. docs/checkpoints.md gives the format."""
