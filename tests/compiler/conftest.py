from fuzz.fixtures import *  # noqa: F403
