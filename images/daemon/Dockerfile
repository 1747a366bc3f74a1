# The daemon, as charts/sandboxd runs it. From the root of a checkout:
#     docker build -f images/daemon/Dockerfile -t NAME .
# BASE needs Python 3.11 or newer with venv, libseccomp and libstdc++. Tools can run its programs.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
# To build with no package index, fill wheels/ and pass "--no-index --find-links wheels".
ARG PIP_OPTIONS=""
COPY . /src
WORKDIR /src
RUN python3 -m venv /opt/sandboxd && \
    /opt/sandboxd/bin/pip install --no-cache-dir $PIP_OPTIONS --constraint constraints.txt '.[otel]'

FROM ${BASE}
COPY --from=build /opt/sandboxd /opt/sandboxd
# The root is read-only, so whatever is not compiled now is compiled in every call.
RUN python3 -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)" && \
    /opt/sandboxd/bin/python -c "import grpc, pyseccomp" && \
    ln -s /opt/sandboxd/bin/sandboxd /usr/local/bin/ && \
    echo sandboxd:x:10001:10001::/home/sandboxd:/bin/sh >>/etc/passwd && \
    echo sandboxd:x:10001: >>/etc/group && \
    mkdir -p /config/sandboxd /home/sandboxd /state && \
    chown 10001:10001 /state
ENV LANG=C.UTF-8 HOME=/home/sandboxd XDG_CONFIG_HOME=/config XDG_STATE_HOME=/state
USER 10001:10001
ENTRYPOINT ["sandboxd"]
CMD ["serve"]
