"""The native backend's own tests of bans and processed logprobs, on one rank and on two."""

from tests.e2e.test_sampling import *  # noqa: F403
