"""A model's parts, and the stages that are made of them."""
