"""One stage a process, under torchrun. The executor is the same: only the links, and the sums at the end, differ."""
