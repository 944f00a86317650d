"""Order, seeding and loading of samples."""
