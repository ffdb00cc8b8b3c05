"""What other projects need in order to use a ShardedModel at full speed. It uses only the public API."""
