"""ONNX graphs -> plans of Triton kernels, compiled ahead of time. Needs neither torch nor a GPU."""
