"""Keep file-sized buffers cheap to allocate."""

import numpy as np


def reuse_large_buffers() -> None:
    """Make glibc keep freed blocks of up to 30 MB instead of faulting in new pages for every file.

    It raises its threshold for that to the size of the largest block freed so far (see mallopt(3)).
    The block here is never touched, so it costs no memory; other allocators ignore it.
    """
    np.empty(30 << 20, np.uint8)
