"""Semantic segmentation of LiDAR point clouds."""
