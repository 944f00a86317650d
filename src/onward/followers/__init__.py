"""Processes that follow a run's files and pass them on: to a tracker, or to a mirror.

They are no threads, since their libraries draw from the global generators, which would change the run, and may hang or
crash, which must not stop it.
"""
