"""The one exception that means "fix your input" rather than "found a bug"."""


class OnwardError(Exception):
    """A problem with settings, data or a run directory. The message names the cause and the remedy."""
