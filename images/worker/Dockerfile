# The HTTP worker. Build from the repository's root, or with scripts/build-images.
ARG BASE=debian:12-slim
FROM $BASE

ARG PACKAGES="ca-certificates git python3 python3-venv"
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $PACKAGES \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/plugbox \
 && useradd --uid 10001 --user-group --home-dir /var/lib/plugbox --no-create-home plugbox \
 && install --directory --owner plugbox --group plugbox --mode 700 /var/lib/plugbox
ENV PATH=/opt/plugbox/bin:$PATH PLUGBOX_HOME=/var/lib/plugbox PLUGBOX_SANDBOX=docker PLUGBOX_WORKER__HOST=0.0.0.0

# The dependencies come first, so that a change to the source does not install them again.
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY requirements.txt /usr/src/plugbox/
RUN pip install --no-cache-dir --requirement /usr/src/plugbox/requirements.txt
COPY . /usr/src/plugbox
RUN pip install --no-cache-dir --no-deps /usr/src/plugbox

USER 10001:10001
WORKDIR /var/lib/plugbox
VOLUME /var/lib/plugbox
EXPOSE 8080
ENTRYPOINT ["plugbox"]
CMD ["serve"]
