"""From a call's arguments to its rows."""
