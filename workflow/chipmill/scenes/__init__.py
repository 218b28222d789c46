"""Finding imagery and reading what it says about itself."""
