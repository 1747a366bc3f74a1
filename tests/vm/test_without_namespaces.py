"""With user namespaces switched off, on a kernel whose Landlock knows only files."""

import subprocess
import sys

import pytest
import work
from guest import sandboxd_json, sh

pytestmark = [pytest.mark.without_namespaces, pytest.mark.usefixtures("on_demand")]


class TestWithoutNamespaces(work.Limits, work.Work):
    def test_the_report_and_doctor_name_the_back_end(self, client):
        assert client.run(["true"]).check().report.enforced.backend == "landlock"
        found = next(one for one in sandboxd_json("doctor")["checks"] if one["name"] == "process")
        assert "max_user_namespaces" in found["fix"]

    def test_the_users_other_processes_cannot_be_signalled(self, client):
        with subprocess.Popen(["sleep", "600"]) as other:
            script = f"sleep 600 & kill $! && ! kill {other.pid}"
            client.run(["sh", "-c", script]).check()
            assert other.poll() is None
            other.kill()

    def test_a_grant_on_9p_can_be_read_and_the_rest_of_it_cannot(self, client):
        def read(path):
            return client.run(["cat", path], read=["/share/examples"])

        assert b"import" in read("/share/examples/demo.py").check().stdout
        assert read("/share/tests/vm/inside").exit_code

    def test_the_demo_passes(self):
        said = sh(sys.executable, "/share/examples/demo.py").stdout
        assert "Hello from api.example.com" in said
        assert "under landlock, seccomp, tracer" in said
