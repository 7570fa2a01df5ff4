"""The native backend's own tests of monitors, on one rank and on two."""

from tests.e2e.test_monitors import *  # noqa: F403
