"""Networks and fixed rules that blend the class probabilities of the views of a point."""
