"""Videos, for either route: people are followed from frame to frame, smoothed, and written as animations."""
