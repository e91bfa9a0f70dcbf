"""The fitted trees, as host data."""
