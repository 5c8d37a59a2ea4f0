"""`ClutchRecovery` against the simulated arm, with random latency on every topic."""

import heapq
import itertools
from functools import partial

import numpy as np
import pytest

from stir_tracking.motion.arm.clutch import MAX_COMMAND_LATENCY, ClutchRecovery
from stir_tracking.motion.arm.servo_controller import ArmState
from stir_tracking.motion.arm.simulated import SimulatedArm

PERIOD = 0.005
IDLE = ArmState("ENABLED", is_homed=True, is_busy=False)
BUSY = IDLE._replace(is_busy=True)


def simulate_clutch(toggle_ticks, seed):
    """Return the arm 1.5 s after the last toggle, and the stamps of `free` and `hold`. Order holds per topic only."""
    rng = np.random.default_rng(seed)
    arm = SimulatedArm()
    recovery = ClutchRecovery()
    queue = []
    sequence = itertools.count()
    arrival_by_topic = {}
    received = {"is_pressed": False}
    stamps = []
    latencies = dict(zip(["servo", "free", "hold", "state", "button"], rng.uniform(0.005, 0.1, 5), strict=True))

    def send_message(topic, now, deliver):
        arrival_by_topic[topic] = max(arrival_by_topic.get(topic, 0), now + latencies[topic] * rng.uniform(0.5, 1))
        heapq.heappush(queue, (arrival_by_topic[topic], next(sequence), deliver))

    def receive_state(state, stamp):
        recovery.record_state(state, stamp)
        received["is_disabled"] = True

    for tick in range(toggle_ticks[-1] + 300):
        now = tick * PERIOD
        if tick in toggle_ticks:
            arm.set_clutch(not arm.is_clutch_pressed)
            send_message("state", now, partial(receive_state, arm.state, now))
            send_message("button", now, partial(received.update, is_pressed=arm.is_clutch_pressed))
        while queue and queue[0][0] <= now:
            heapq.heappop(queue)[2]()
        if "is_disabled" not in received:
            recovery.record_servo(now)
            send_message("servo", now, partial(setattr, arm, "is_free", False))
        elif command := recovery.select_command(received["is_pressed"], now):
            stamps.append(now)
            send_message(command, now, getattr(arm, command))
    return arm, stamps


@pytest.mark.parametrize("toggle_count", [1, 2, 3, 4])
def test_final_control_mode_matches_clutch(toggle_count):
    for seed in range(15):
        toggle_ticks = (30 + np.random.default_rng(seed).integers(1, 70, toggle_count).cumsum()).tolist()
        arm, stamps = simulate_clutch(toggle_ticks, seed)
        assert arm.is_free == bool(toggle_count % 2)
        assert max(stamps, default=0) < toggle_ticks[-1] * PERIOD + 2 * MAX_COMMAND_LATENCY


@pytest.mark.parametrize(
    ("servo_stamp", "state", "is_pressed", "expected"),
    [
        (10.0, BUSY, True, "free"),
        (None, BUSY, True, None),
        (9.0, BUSY, True, None),
        (10.0, BUSY, False, None),
        (10.0, IDLE, True, None),
        (10.0, IDLE, False, None),
        (10.0, BUSY._replace(state="PAUSED"), True, None),
        (10.0, BUSY._replace(is_homed=False), True, None),
    ],
)
@pytest.mark.parametrize("now", [10.01, 12.0])
def test_free_requires_pressed_clutch_and_servo_in_flight(servo_stamp, state, is_pressed, expected, now):
    recovery = ClutchRecovery()
    if servo_stamp:
        recovery.record_servo(servo_stamp)
    recovery.record_state(state, 10.0)
    assert recovery.select_command(is_pressed, now) == expected


def test_free_arm_sags_without_operator_until_hold():
    arm = SimulatedArm()
    arm.free()
    arm.advance_time(1)
    arm.hold()
    arm.advance_time(1)
    assert arm.state == IDLE
    assert arm.setpoint.position[2] == pytest.approx(0.042)


def test_clutched_arm_retracts_until_servo_command():
    arm = SimulatedArm()
    arm.set_clutch(True)
    arm.advance_time(1)
    assert arm.state == BUSY
    assert arm.setpoint.position[2] == pytest.approx(0.03)
    arm.servo(arm.setpoint)
    arm.advance_time(1)
    assert arm.setpoint.position[2] == pytest.approx(0.03)
