"""Showing results: console tables, trackers, the model card, and an HTML report that needs no scripts or network."""
