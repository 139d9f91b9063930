"""SAT-HMR (Su et al., CVPR 2025) and a skinned body model."""
