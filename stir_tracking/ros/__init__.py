"""One module per node, and their shared code. Only this package imports ROS."""

import os

# The nodes' matrices are small, so extra BLAS threads would only busy-wait on the cores that the tracker needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# When another process occupies a core, torch's busy-waiting threads make a frame several times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
