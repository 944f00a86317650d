"""Published methods, written on the public names of the engine."""
