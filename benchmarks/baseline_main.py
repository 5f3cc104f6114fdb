"""The baseline for a verdict: a new process, stock `load_inline`, 5 checks and 100 timed calls.

Usage: baseline_main.py PROBLEM CANDIDATE DEVICE. Prints the status.
"""

import runpy
import sys

import torch


def judge(problem_file: str, candidate_file: str, device: str) -> str:
    problem = runpy.run_path(problem_file)
    try:
        candidate = runpy.run_path(candidate_file)["ModelNew"]().to(device)
    except RuntimeError as error:
        if "Error building extension" not in str(error):
            raise
        return "compile_error"
    reference = problem["Model"]().to(device)
    for _ in range(5):
        inputs = [tensor.to(device) for tensor in problem["get_inputs"]()]
        if not torch.allclose(candidate(*inputs), reference(*inputs), atol=1e-4, rtol=1e-4):
            return "incorrect"
    for _ in range(100):
        candidate(*inputs)
        if device == "cuda":
            torch.cuda.synchronize()
    return "correct"


if __name__ == "__main__":
    print(judge(*sys.argv[1:]))
