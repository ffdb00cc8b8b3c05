"""Where things go: blocks onto stages, rows into micro-batches, and work into time."""
