"""What runs a layout: pipelined stages, the model's own forward, or hand-built stages. Jobs know nothing of losses."""
