"""Small scripts that a sandbox gets beside programs that would otherwise fail in it, or fail without a reason."""

from typing import NamedTuple

#: First on PATH while git's files in the workspace are read-only.
GIT_FOLDER = "/opt/plugbox/git"

_GIT = f"""#!/bin/sh
PATH=$PATH:; PATH=${{PATH%%{GIT_FOLDER}:*}}${{PATH#*{GIT_FOLDER}:}}; PATH=${{PATH%:}}
for word; do
  case $word in
    add|am|branch|checkout|cherry-pick|commit|fetch|init|merge|mv|pull|rebase|remote|reset|restore|revert|\\
    rm|stash|submodule|switch|tag|worktree)
      git "$@"; status=$?
      if [ $status != 0 ]; then
        folder=$(git rev-parse --git-dir 2>/dev/null || echo .git)
        [ ! -e "$folder" ] || [ -w "$folder" ] || echo "hint: Plugbox keeps git's own files read-only, since git on\\
 the host runs what they name. To allow changes, the user can pass --workspace DIR:git." >&2
      fi
      exit $status
  esac
done
exec git "$@"
"""


class Wrapper(NamedTuple):
    """An executable file at `path`, for a sandbox that has `program`."""

    program: str
    path: str
    text: str


WRAPPERS = (
    Wrapper("git", f"{GIT_FOLDER}/git", _GIT),
    # Chromium's own sandbox needs new namespaces, which this one refuses. Debian's launcher reads this folder.
    Wrapper("chromium", "/etc/chromium.d/plugbox", 'export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox"\n'),
    # Playwright and Puppeteer look only here. There is no display.
    Wrapper("chromium", "/opt/google/chrome/chrome", '#!/bin/sh\nexec chromium --no-sandbox --headless "$@"\n'),
)
