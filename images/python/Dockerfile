# Python tools. BASE needs python3, and pip if there are PACKAGES.
ARG BASE=python:3.13-slim
FROM ${BASE}
ARG PACKAGES=""
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
RUN set -f; [ -z "$PACKAGES" ] || python3 -m pip install --no-cache-dir -- $PACKAGES
# The root is read-only in a call, so whatever is not compiled now is compiled in every call.
RUN python3 -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)"
RUN command -v python || ln -s "$(command -v python3)" /usr/local/bin/python
USER 65534:65534
CMD ["python3"]
