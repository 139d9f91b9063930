"""Scoring evaluation sets, each sample exactly once."""
