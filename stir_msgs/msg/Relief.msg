# The shape of the patch under a scan, for a controller that must find its own way to the target.
# One goes out with each target, under the same header.
std_msgs/Header header

float64[] positions       # x, y, z of places on the tissue, in metres
float64 spacing           # about how many metres they lie apart
geometry_msgs/Vector3 up  # the normal of the patch as a whole, towards the camera
