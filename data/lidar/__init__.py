"""LiDAR scans and surveys: readers, label maps, augmentation, and the samples that the networks take."""
