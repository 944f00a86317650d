"""The loop, one step, compilation and evaluation."""
