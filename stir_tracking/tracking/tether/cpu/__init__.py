"""The matcher on a CPU: ONNX Runtime runs the network, and numba samples and correlates its feature maps."""
