"""View fusion: the task, its metrics and its commands."""
