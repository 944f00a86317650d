"""Inductive Moment Matching (arXiv 2503.07565): images in one to eight network calls."""
