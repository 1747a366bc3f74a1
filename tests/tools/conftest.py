from tests.shim.warm import warm_shim  # noqa: F401
