"""A regular package, or the one of this name that torch-fidelity installs would be imported in its place."""
