# The queries or the true places of points, for the image with this header's stamp.

uint16 VERSION=1

uint8 NEAREST=0  # no identity: a point is scored against the nearest label (STIR 2025)
uint8 INDEXED=1  # label i belongs to query i (STIR 2026, labelled clips)
uint8 ANCHORS=2  # one point on each of a clip's anchor frames (SurgWMBench)

std_msgs/Header header
uint16 version 1
string clip
uint8 protocol
float64 duration   # of the clip, in seconds
string difficulty  # SurgWMBench's rating; else empty

geometry_msgs/Point[] pixels  # x is the column and y the row in the left image
bool[] visible

# A list of its own: under NEAREST, not every 2D label has a 3D one.
geometry_msgs/Point[] positions  # metres, in the rectified left optical frame
bool[] visible_3d
