"""Cameras, clouds and photos, and the batch files made from them."""
