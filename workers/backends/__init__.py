"""What runs a kernel on one device."""

import os

# pyopencl reads this as it loads. Its own caches hold pickles, and fail in a read-only home.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
