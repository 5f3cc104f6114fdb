"""Builds what a candidate asks of `load_inline`, outside the candidate's process.

`load_inline` in a runner is a request to the worker. A first pass without the device finds most builds, and only
compiler errors count there. If a later call asks for another build, the worker gives up the device, builds, and takes
the device again. The first pass also compiles the Triton kernels that a call on meta tensors reaches, and the runner
starts with those in its cache.
"""
