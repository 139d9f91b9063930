"""Using a trained model: evaluation and inference."""
