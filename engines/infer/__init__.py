"""From inputs to predictions: a resumable job over a folder, or calls from Python."""
