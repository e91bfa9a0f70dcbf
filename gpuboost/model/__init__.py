"""A fitted model as host data: its trees, all else that decides a prediction, and its file."""
