"""Errors and warnings that user input can cause. Any other exception is a bug.

A message names a parameter in backticks, as in "increase `max_points`". Each interface replaces that name with its own:
a flag on the command line, and a control on the page.
"""

import re
from collections.abc import Mapping

_PARAMETER = re.compile(r"`(\w+)`(?! extra\b)")  # an optional extra may have the name of a parameter


class StirError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


class CalibrationError(StirError):
    """A calibration that cannot be read, or is invalid for these images."""


class DiscontinuityError(StirError):
    """The image size changes, or time goes back, within a recording."""


class StirWarning(UserWarning):
    """Input that is usable only in part, or not as intended."""


class StereoWarning(StirWarning):
    """3D is withheld, because the left and right images are inconsistent with the calibration or with each other."""


class EpochWarning(StirWarning):
    """A new epoch, which the caller did not request, has dropped points."""


def replace_parameter_names(message: object, names: Mapping[str, str]) -> str:
    """Return `message` with each backticked parameter that is a key of `names` replaced by its value."""
    return _PARAMETER.sub(lambda match: names.get(match[1], match[0]), str(message))
