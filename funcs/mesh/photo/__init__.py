"""Meshes from real photos with no training: a person detector, a keypoint model, the lifter and a fit of the body."""
