"""Aerial surveys: georeferenced clouds of any extent, levelled on their terrain and cut into tiles."""
