# Compiles the containers' PID 1, for a host that has no C compiler. sandboxd takes /init out of it.
ARG BASE=alpine:3
FROM ${BASE}
RUN command -v cc || apk add --no-cache gcc linux-headers musl-dev
COPY init.c /
RUN cc -static -pthread -Os -s -o /init /init.c
