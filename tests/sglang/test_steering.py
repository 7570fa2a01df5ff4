"""The native backend's own tests of steering, on one rank and on two."""

from tests.e2e.test_steering import *  # noqa: F403
