"""How a call runs. `run.py` has the whole step, and `model.py` the public front."""
