"""Timings beside the peers, and the returns of tuned recipes. Nothing here runs in CI."""
