"""The native backend's own tests of programs, on one rank and on two."""

from tests.e2e.test_programs import *  # noqa: F403
