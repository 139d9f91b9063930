"""Checkpoints and the run folder: writing, finding and checking them."""
