"""Where things are inside every sandbox, on every back end."""

#: The two folders that outlive a sandbox. Each is a mount of its own.
WORKSPACE = "/workspace"
STATE = "/plugbox"

HOME = f"{STATE}/home"
CACHE = f"{STATE}/cache"
DATA = f"{STATE}/data"
PLUGINS = f"{STATE}/plugins"
SKILLS = f"{STATE}/skills"
#: There while a restore is under way, or after one was interrupted.
JOURNAL = f"{STATE}/restore"

#: Sockets and scratch files of one sandbox. `/tmp` ends with the sandbox.
RUN = "/tmp/.plugbox"

#: The name server in the sandbox's `/etc/resolv.conf`. The gate answers there.
RESOLVER = "127.0.0.53"

#: The uid and gid that programs see under bubblewrap.
UID = 1000


def plugin_root(name: str, digest: str) -> str:
    """Each version has its own root, so that commands which overlap on a session can run different ones."""
    return f"{PLUGINS}/{name}/{digest[:16]}"


def skill_root(name: str, digest: str) -> str:
    """The folder of a skill that belongs to no plugin. It ends in the name, as Agent Skills requires."""
    return f"{SKILLS}/{digest[:16]}/{name}"


def plugin_data(name: str) -> str:
    return f"{DATA}/{name}"
