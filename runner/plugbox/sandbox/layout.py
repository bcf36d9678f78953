"""Where things are inside every sandbox, on every back end. The guest imports this too."""

#: The two folders that outlive a sandbox. Each is a mount of its own.
WORKSPACE = "/workspace"
STATE = "/plugbox"

#: The agent's and the operator's.
HOME = f"{STATE}/home"
CACHE = f"{STATE}/cache"
#: Has a folder for each project, which is closed to the agent in any other.
CONVERSATIONS = f"{STATE}/conversations"
#: The project of a sandbox that has the session's own workspace, and no folder of the user's.
OWN_PROJECT = "own"
#: Each of these has a folder for each plugin.
HOMES = f"{STATE}/homes"
CACHES = f"{STATE}/caches"
INSTALLS = f"{STATE}/installs"
DATA = f"{STATE}/data"
PLUGINS = f"{STATE}/plugins"
SKILLS = f"{STATE}/skills"
#: The folder, in `HOMES` and in `CACHES`, of what all plugins shared in format 1: see `guest/migration.py`.
FORMAT_1 = ".format-1"
#: Where format 1 had the conversations of all projects, in `HOME`.
FORMAT_1_CONVERSATIONS = ".plugbox"
#: Which files of the workspace have been acknowledged.
ACKNOWLEDGED = f"{STATE}/acknowledged"
#: There while a restore is under way, or after one was interrupted.
JOURNAL = f"{STATE}/restore"

#: A mount in memory, like `/tmp`, for the temporary folders that are not shared. It ends with the sandbox.
SCRATCH = "/plugbox-tmp"
AGENT_TEMP = f"{SCRATCH}/.agent"
#: The sockets and files that the worker offers to programs. No plugin or agent can change them.
RUN = f"{SCRATCH}/.run"
#: A `/proc` that hides no process, on a back end that can make the usual one hide some.
ALL_PROCESSES = "/plugbox-proc"
#: Where the user's folders that are configured for one plugin are mounted.
HOST_FOLDERS = "/plugbox-folders"
#: Where prepared installs are shown.
VIEWS = "/plugbox-views"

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


def plugin_home(name: str) -> str:
    return f"{HOMES}/{name}"


def plugin_cache(name: str) -> str:
    return f"{CACHES}/{name}"


def plugin_temp(name: str) -> str:
    return f"{SCRATCH}/{name}"


def plugin_host_folders(name: str) -> str:
    """Only that plugin can use what is mounted below this. It is closed even to the agent."""
    return f"{HOST_FOLDERS}/{name}"


def plugin_views(name: str) -> str:
    """Where the plugin's programs see its prepared installs."""
    return f"{VIEWS}/installs/{name}"


def plugin_installs(name: str) -> str:
    """What the plugin has changed in its prepared installs."""
    return f"{INSTALLS}/{name}"


def plugin_folders(name: str) -> list[str]:
    """All that a session stores for a plugin."""
    waiting = [f"{parent}/{FORMAT_1}/waiting" for parent in (HOMES, CACHES)]
    return [f"{parent}/{name}" for parent in (*waiting, DATA, HOMES, CACHES, INSTALLS, PLUGINS)]
