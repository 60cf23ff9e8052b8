"""Timings beside the peers, and the returns of tuned recipes. Nothing here runs in CI."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
