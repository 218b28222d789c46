"""A run's settings: the model, and how files and arguments fill it."""
