"""A kernel that kernelloop verified, as a drop-in for its reference. See README.md."""

from .drop_in import accelerate, build, restore, usage

__all__ = ["accelerate", "build", "restore", "usage"]
