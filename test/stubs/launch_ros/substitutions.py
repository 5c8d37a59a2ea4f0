from ament_index_python import get_package_share_directory


def FindPackageShare(package):
    return lambda service: get_package_share_directory(package)
