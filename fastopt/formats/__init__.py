"""The storage formats that all backends share. docs/precision.md describes their bits."""
