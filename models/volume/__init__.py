"""3D U-Nets described by architecture strings."""
