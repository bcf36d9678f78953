# What plugins run on. Build from the repository's root, or with scripts/build-images.
ARG BASE=node:24.16.0-bookworm-slim
FROM $BASE

ARG PACKAGES="ca-certificates curl git procps python-is-python3 python3 python3-pip python3-venv"
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $PACKAGES \
 && rm -rf /var/lib/apt/lists/*

ARG UV=uv==0.14.0
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
RUN pip install --no-cache-dir --break-system-packages --root-user-action ignore "$UV"

RUN (! id node 2>/dev/null || userdel --remove node) \
 && useradd --uid 1000 --user-group --home-dir /plugbox/home --no-create-home plugbox \
 && install --directory --owner plugbox --group plugbox /workspace /plugbox
USER 1000:1000
ENTRYPOINT []
CMD ["python3"]
