import subprocess
import sys


def test_shims_of_one_host_name_the_same_process_through_a_shell():
    ask = f"{sys.executable} -c 'from sandboxd.shim.host_process import *; print(host_process())'"
    other_host = f"{sys.executable} -c 'import os, sys; os.system(sys.argv[1])' \"$0\""
    direct, wrapped, other = (
        subprocess.check_output(["sh", "-c", script, ask])
        for script in (f"exec {ask}", f"{ask}; true", other_host)
    )
    assert direct == wrapped != other
