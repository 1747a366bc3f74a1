# Node tools. BASE needs node, and npm if there are PACKAGES.
ARG BASE=node:22-slim
FROM ${BASE}
ARG PACKAGES=""
RUN node --version
RUN set -f; [ -z "$PACKAGES" ] || { npm install --global -- $PACKAGES && npm cache clean --force; }
ENV NODE_PATH=/usr/local/lib/node_modules NPM_CONFIG_UPDATE_NOTIFIER=false
USER 65534:65534
CMD ["node"]
