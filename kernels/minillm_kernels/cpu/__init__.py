from minillm_kernels.reference import *  # noqa: F403
