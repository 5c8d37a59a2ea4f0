"""The matcher in torch, on fixed shapes, so that a whole frame is one CUDA graph."""
