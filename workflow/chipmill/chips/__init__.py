"""Points and scenes become a store of chips."""
