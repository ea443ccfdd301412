"""tpuctl takes a recipe to a vLLM endpoint on a Cloud TPU.

The command line is the public interface. Every submodule is private and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
