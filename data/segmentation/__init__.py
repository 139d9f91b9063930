"""Photos with masks: finding, reading and augmenting them."""
