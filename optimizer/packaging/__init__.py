"""Makes the files of a package that runs without kernelloop: kernels, a manifest and the runtime."""
