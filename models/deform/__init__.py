"""The deformation network, field algebra and the random processes that it learns to undo."""
