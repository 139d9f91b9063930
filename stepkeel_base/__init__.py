"""What the engine, readers and networks all stand on. It imports none of them."""
