"""Multi-person 3D human mesh recovery from single images."""
