"""TFRecord and NumPy files."""
