"""A proxy that keeps long LLM conversations inside the model's window.

The public surface is the `context-proxy` command, its settings file and its HTTP routes. In Python only `__version__`
is public: every submodule may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
