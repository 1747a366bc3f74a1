cat >work.py <<'EOF'
import asyncio, ctypes.util, getpass, http.server, mimetypes, multiprocessing, os, pty, shutil
import socket, sqlite3, ssl, subprocess, sys, tempfile, threading, urllib.request, uuid, zoneinfo
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import shared_memory


async def child():
    process = await asyncio.create_subprocess_exec("echo", "child", stdout=subprocess.PIPE)
    return await process.communicate()


if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
            print(method, list(pool.map(abs, [-1, -2])))
    memory = shared_memory.SharedMemory(create=True, size=4096)
    memory.unlink()
    print(asyncio.run(child()))

    handler = http.server.SimpleHTTPRequestHandler
    handler.log_message = lambda *_: None
    server = http.server.HTTPServer(("localhost", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(urllib.request.urlopen(f"http://localhost:{server.server_port}/work.py").status)

    with tempfile.TemporaryDirectory() as directory:
        shutil.copy2("work.py", directory)
        print(sqlite3.connect(f"{directory}/db").execute("pragma journal_mode=wal").fetchall())
    print(zoneinfo.ZoneInfo("Europe/Paris"), mimetypes.guess_type("a.png"), os.cpu_count())
    print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 0)
    print(ctypes.util.find_library("m"), socket.getservbyname("https"), uuid.uuid4().version)
    print(bool(getpass.getuser()), os.isatty(pty.openpty()[1]), sys.stdout.encoding)
EOF
python3 work.py
python3 -m venv --without-pip env && env/bin/python -c 'import sys; print(sys.prefix.endswith("env"))'
