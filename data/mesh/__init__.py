"""Bodies, annotations, synthetic scenes and augmentation for human mesh recovery."""
