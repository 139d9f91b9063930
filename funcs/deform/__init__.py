"""Deformation diffusion: the task, its losses, evaluation, registration and augmentation."""
