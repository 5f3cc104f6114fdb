"""Code that is copied into candidates and exports. It needs only torch, and kernelloop never imports it."""
