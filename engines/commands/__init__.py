"""The commands beside --mode: one module each, with a `main(arguments)`."""
