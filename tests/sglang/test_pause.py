"""The native backend's own tests of pausing and resetting, on one rank and on two."""

from tests.trainers.test_pause import *  # noqa: F403
