from pyllama.runtime.constants import *  # noqa: F403
