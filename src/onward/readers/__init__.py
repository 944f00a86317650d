"""Users' files, read as people really save them. These modules are public, for recipes and for your own data sets."""
