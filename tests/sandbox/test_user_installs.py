"""What skills tell the agent to install works, and lasts for the session."""

import os
import sys
from pathlib import Path

from tests.gate.indexes import serve_npm, serve_python
from tests.gate.servers import Web
from tests.support.needs import tool


def test_pip_install_and_npm_install_g_last_and_reach_no_plugin(cli, home, make_plugin):
    cli.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), cli.env["PATH"], str(tool("node/bin"))])
    one, other = make_plugin("one"), make_plugin("other")
    as_agent = ("exec", "-p", one, "-p", other, "--", "sh", "-ec")
    with Web() as web:
        url, web.default = f"http://index.localhost:{web.port}", lambda handler: handler.answer(status=404)
        serve_npm(web, url, tool("servers/node_modules"))
        serve_python(web, url, next(tool("servers/python").glob("lib/*/site-packages")))
        (home / "settings.toml").write_text(
            f'[network]\npolicy = "allowlist"\nnpm_registry = "{url}/npm/"\npython_index = "{url}/simple/"\n'
        )
        cli(*as_agent, "pip install -q --disable-pip-version-check tzlocal; npm install -g --no-audit which")
    use = "python3 -c 'import tzlocal; print(tzlocal.__file__)'; node-which sh; node -p 'typeof require(\"which\")'"
    module, shell, kind = cli(*as_agent, use).stdout.split()
    assert (module.startswith("/plugbox/home/.local/"), Path(shell).name, kind) == (True, "sh", "function")
    assert cli("exec", "-p", one, "--", "sh", "-c", f"command -v node-which; {use}", status=1).stdout == ""
