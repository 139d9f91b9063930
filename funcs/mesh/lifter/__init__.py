"""Training the network that lifts 2D keypoints to a pose, from motion capture alone."""
