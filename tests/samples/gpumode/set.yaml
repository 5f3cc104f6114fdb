name: Samples
problems:
  - directory: set/scale_py
    name: scale
    gpus: [H100]
