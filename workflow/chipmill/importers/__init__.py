"""Other datasets become stores."""
