"""Stores become other formats."""
