builtin_interfaces/Time received   # when the pair was complete, on the node's clock
builtin_interfaces/Time published
float64 compute_time               # seconds, from the frame in host memory to the result in host memory
uint64 frames_dropped              # left images received but not tracked, since the node started
