"""Where the chips are wanted: tables of points, in the forms that people have."""
