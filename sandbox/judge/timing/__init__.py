"""Times a correct candidate against its baselines."""
