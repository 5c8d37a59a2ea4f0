# The README's ROS lines, on ROS's own image: docker build --build-arg DISTRO=lyrical --tag stir_tracking .
ARG DISTRO=jazzy
FROM ros:${DISTRO} AS workspace
ARG DEBIAN_FRONTEND=noninteractive
ARG PIP_NO_CACHE_DIR=1
# pip's --user directory, outside root's home so that any user can run the nodes.
ENV PYTHONUSERBASE=/opt/python
WORKDIR /workspace
COPY . src/stir_tracking
RUN lines=$(src/stir_tracking/.ci/readme_lines) && /ros_entrypoint.sh bash -ec "$lines" \
    && rm -rf /var/lib/apt/lists/*
ENTRYPOINT ["/bin/bash", "-c", "source /workspace/install/setup.bash -- && exec \"$@\"", "--"]
CMD ["ros2", "launch", "stir_tracking", "demo.launch.py"]

# The follower's tests need the dVRK's messages.
FROM workspace AS test
RUN git clone --depth 1 --branch 1.3.0 https://github.com/collaborative-robotics/crtk_msgs.git src/crtk_msgs \
    && /ros_entrypoint.sh colcon build --packages-select crtk_msgs
CMD ["src/stir_tracking/.ci/test_on_ros"]

FROM workspace
