"""Everything around a run: scoring, watching, recording, converting, plotting and sweeping."""


class RunError(Exception):
    """A fault that one line explains. Each script has its own class of this name."""
