# An outline that tracked points carry. What has no value is NaN, and each _sigma is a standard deviation.

uint8 LOST=0
uint8 PREDICTED=1
uint8 MEASURED=2

string name

# These are of the surface, in metres, once the region has had 3D. Until then they are of the image, and area is NaN.
bool on_surface
uint8 state
float64 seen          # the share of the region that is measured
float64 area
float64 area_sigma
float64 perimeter
float64 perimeter_sigma
float64 strain_major  # principal engineering strains: 0.3 is 30% longer
float64 strain_major_sigma
float64 strain_minor
float64 strain_minor_sigma
builtin_interfaces/Time strain_since
geometry_msgs/Point[] positions  # the outline, in the header's frame

# These are always of the image.
uint8 image_state
float64 area_pixels
float64 area_pixels_sigma
float64 perimeter_pixels
float64 perimeter_pixels_sigma
float64 image_strain_major
float64 image_strain_major_sigma
float64 image_strain_minor
float64 image_strain_minor_sigma
geometry_msgs/Point[] outline  # x is the column and y the row in the left image

int64[] ids                   # the points on tracks that carry it
geometry_msgs/Point[] pixels  # where those are
