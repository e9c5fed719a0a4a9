"""Real providers for the mock to play: `Provider(window, profile=PROFILES["gemini"])`."""

from testbed.profiles.table import PROFILES

__all__ = ["PROFILES"]
