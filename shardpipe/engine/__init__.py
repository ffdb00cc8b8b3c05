"""How a call runs: the pipelined path, and the direct path behind it."""
