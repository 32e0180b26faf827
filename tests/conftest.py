import os

# Test workers share the cores, where spinning BLAS threads would only get in each other's way.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Keep out of the user's cache of compiled code. The tests of the cache name a folder of their own.
os.environ["TINYGRAD_MLP_CACHE"] = "off"

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
