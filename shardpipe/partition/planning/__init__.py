"""Decisions as values: the plan, a call's micro-batches and their schedule, and the costs that choose them."""
