from tests.sandbox.conftest import box, host, process  # noqa: F401
from tests.supervisor.conftest import project  # noqa: F401
