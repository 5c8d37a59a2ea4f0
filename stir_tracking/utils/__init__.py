"""Format-independent file input and output, device selection, and latency statistics."""
