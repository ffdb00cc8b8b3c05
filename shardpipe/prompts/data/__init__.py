"""Data files to examples. Nothing here imports torch, so a bad file is reported before a model loads."""
