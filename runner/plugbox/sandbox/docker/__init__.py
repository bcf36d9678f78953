"""The Docker back end: one container for each sandbox, with its storage in named volumes."""

from plugbox.sandbox.docker.backend import DockerBackend as create

__all__ = ["create"]
