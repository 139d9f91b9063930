"""LiDAR scans and surveys: readers, label maps, augmentation, and the views that the networks take."""
