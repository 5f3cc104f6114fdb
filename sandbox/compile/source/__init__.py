"""Reads C++ and CUDA source, and divides it between g++ and nvcc. Pure text: nothing here runs a compiler."""
