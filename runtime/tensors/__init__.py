"""Tensors in nested values: walking, copying and comparing them. The judge uses these too."""
