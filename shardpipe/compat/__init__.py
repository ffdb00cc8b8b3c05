"""Everything that leans on the insides of torch, transformers or their kin. After an upgrade, look here first."""
