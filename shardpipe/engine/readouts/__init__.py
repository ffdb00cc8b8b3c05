"""What a caller wants from the last stage: logits, token losses or a `loss_fn`. Each serves every job."""
