"""The definitions, workloads, solutions and traces of SOL-ExecBench and flashinfer-bench."""
