"""What a run measures, and where the measurements go."""
