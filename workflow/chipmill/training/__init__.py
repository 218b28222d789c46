"""Stores become batches."""
