from tests.support.sandboxes import run


async def test_an_allowed_host_is_reached_in_each_way(open_gate, sandbox, web):
    await open_gate(f"web.test:{web.port}", f"localhost:{web.port}", policy="allowlist")
    url = f"http://web.test:{web.port}/"
    for arguments in ([url], ["-p", url], ["--noproxy", "*", url], [f"http://127.0.0.1:{web.port}/"]):
        assert await run(sandbox, "curl", "-sS", *arguments) == (0, "hello", "")
