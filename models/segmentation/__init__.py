"""Networks that give each pixel of a photo a class."""
