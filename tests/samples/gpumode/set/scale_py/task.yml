files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
lang: "py"
description: |
  Scale a vector into the given buffer.
  ```
  out = x * gain
  ```
tests:
  - {"size": 5, "seed": 1}
  - {"size": 130, "seed": 2}
benchmarks:
  - {"size": 1024, "seed": 3}
  - {"size": 4096, "seed": 4}
