"""Pictures and tables of stores and scenes."""
