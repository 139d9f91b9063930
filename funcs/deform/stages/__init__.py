"""The stages of registration that learn nothing: a search for the pose, then rigid, affine and deformable fits."""
