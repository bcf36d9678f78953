# A sandbox image with Codex, Goose and Pi. Build from the repository's root, or with scripts/build-images.
ARG BASE=localhost/plugbox-sandbox
FROM $BASE
USER 0:0

ARG npm_config_cache=/tmp/npm
ARG npm_config_offline=false
ARG npm_config_registry
COPY scripts/tools/agents/package.json /opt/agents/
RUN cd /opt/agents \
 && npm install --ignore-scripts --no-audit --no-fund --no-package-lock --no-update-notifier \
 && for file in node_modules/.bin/codex node_modules/.bin/pi node_modules/@aaif/goose-binary-*/bin/goose; do \
      chmod a+x "$file" && ln -s "$PWD/$file" /usr/local/bin/ || exit 1; \
    done \
 && rm -rf /tmp/npm

# Further clients, with spaces between them: PACKAGE@VERSION from npm, or PACKAGE==VERSION from PyPI.
ARG CLIENTS=
RUN for package in $CLIENTS; do \
      case $package in \
        *==*) uv pip install --no-cache --system --break-system-packages "$package" ;; \
        *) npm install --global --prefix /usr/local --no-audit --no-fund "$package" ;; \
      esac || exit 1; \
    done \
 && rm -rf /tmp/npm
USER 1000:1000
