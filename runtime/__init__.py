"""What ships in a package: applies a manifest's kernels and CUDA graphs to a model, wherever they were verified.

It is copied whole into each package, so it imports nothing else of kernelloop's. This file and `manifest` do not
import torch, since the service reads them.
"""
