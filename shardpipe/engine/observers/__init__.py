"""What reads or changes a module's values during a call."""
