"""Like the real module, this requires the dtype of the fields, and never sets `is_dense`."""

import numpy as np
from sensor_msgs.msg import PointCloud2, PointField

FORMATS = {PointField.FLOAT32: "<f4", PointField.UINT32: "<u4"}


def dtype_from_fields(fields):
    names, formats, offsets = zip(
        *((field.name, FORMATS[field.datatype], field.offset) for field in fields), strict=True
    )
    return np.dtype({"names": names, "formats": formats, "offsets": offsets})


def create_cloud(header, fields, points):
    assert points.dtype == dtype_from_fields(fields)
    sizes = {"height": 1, "width": len(points), "point_step": points.itemsize, "row_step": points.nbytes}
    return PointCloud2(header=header, fields=fields, data=points.tobytes(), **sizes)
