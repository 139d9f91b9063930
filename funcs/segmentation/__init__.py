"""Semantic segmentation of photos: the task, its scores and its outputs."""
