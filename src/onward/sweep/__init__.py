"""Many runs of one recipe: grids, seeds and searches."""
