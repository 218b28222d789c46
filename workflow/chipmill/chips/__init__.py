"""Samples and scenes become a store of chips."""
