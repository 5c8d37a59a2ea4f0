#!/usr/bin/env bash
# Builds the packages with colcon, and runs a command with them and with DDS on loopback: with_ros.sh VENV COMMAND...
# shellcheck disable=SC1091
set -eo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$1/bin/activate"
shift

export AMENT_PREFIX_PATH=${AMENT_PREFIX_PATH:-$VIRTUAL_ENV}
workspace=$VIRTUAL_ENV/colcon
packages=("$here/.." "$here/../stir_msgs")
[[ $VIRTUAL_ENV != */.venv-test ]] || packages+=("$here"/stub_*_msgs)
if ! MAKEFLAGS=-j1 python -m colcon --log-base "$workspace/log" build --base-paths "${packages[@]}" \
  --build-base "$workspace/build" --install-base "$workspace/install" >"$workspace.txt" 2>&1; then
  cat "$workspace.txt"
  exit 1
fi
source "$workspace/install/setup.bash"

# Last on the path, so that a real module always wins.
echo "$here/stubs" >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/stubs.pth"

export STIR_TEST_ROS=1 ROS_LOG_DIR=$workspace/ros_log ROS_DOMAIN_ID=$((RANDOM % 80 + 20))
export RMW_IMPLEMENTATION=rmw_fastrtps_cpp
unset ROS_STATIC_PEERS ROS_DISCOVERY_SERVER FASTRTPS_DEFAULT_PROFILES_FILE FASTDDS_DEFAULT_PROFILES_FILE
if unshare -rn ip link set lo up 2>/dev/null; then
  exec unshare -rnm sh -c 'ip link set lo up && mount -t tmpfs shm /dev/shm && exec "$@"' isolated "$@"
fi
# Fast DDS 2 reads the first variable, and Fast DDS 3 the second.
export FASTRTPS_DEFAULT_PROFILES_FILE=$workspace/loopback.xml FASTDDS_DEFAULT_PROFILES_FILE=$workspace/loopback.xml
sed 's#<type>UDPv4</type>#&<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>#' \
  "$here/../config/fastdds_images.xml" >"$FASTRTPS_DEFAULT_PROFILES_FILE"
exec "$@"
