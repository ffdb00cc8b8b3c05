"""The processes of a run. Under torchrun each is one stage, and only the links and the sums at the end differ."""
