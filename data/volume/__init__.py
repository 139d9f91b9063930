"""Scans on their way to the network: normalisation, placement, augmentation and model files."""
