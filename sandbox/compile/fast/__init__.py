"""The fast path: the same library as torch's own build ("stock") gives, in seconds.

- The lean headers are torch's own, without `IValue`, the JIT, and the operators that the source does not name.
- Binding goes through a library that is built once. It holds the real pybind11, so conversions, overloads, docstrings
  and errors are stock's.
- Kernel templates are instantiated from an outline of the host code, so that nvcc starts at once. If the host object
  needs an instance that this guess lacks, or the arguments are deduced, nvcc runs after g++, from its symbols.
- nvcc gets two threads for the device code, unless the candidate's flags name a number.

Code that needs more than the lean headers fails to compile, and falls back to the next slower path. An error is
reported at once only if stock is certain to give it too: a syntax error in a function's body, a name that none of
stock's headers declares, or a refusal by the assembler. What g++ would accept and nvcc would not is sent to nvcc: a
kernel called without `<<<...>>>`, a `__device__` function called from the host, or a bad template instance in dead
code.
"""
