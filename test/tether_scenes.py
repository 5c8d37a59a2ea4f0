"""Image sequences for tether's tests."""

from helpers import add_sensor_noise

from stir_tracking import Frame


def render_left_images(scene, frame_count, rate=25):
    return [scene.render(0, index / rate) for index in range(frame_count)]


def create_frames(images, rate=25):
    return [Frame(image, stamp=index / rate) for index, image in enumerate(images)]


def create_noisy_frames(images, rate=25):
    """Sensor noise keeps a repeated image from counting as frozen."""
    return create_frames((add_sensor_noise(image, index) for index, image in enumerate(images)), rate)
