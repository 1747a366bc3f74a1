from tests.sandbox.conftest import host, process  # noqa: F401
