"""The one suite that every adapter must pass, with its real client."""

import asyncio
import base64
import json
import re
import threading
from uuid import uuid4

import pytest
from msgspec.structs import replace

from plugbox import Configuration
from plugbox.agents import catalogue
from plugbox.agents.events import (
    Conversation,
    DisabledTools,
    Finished,
    Notice,
    Reasoning,
    ServerStatus,
    Started,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from plugbox.agents.model import PROVIDERS, Model
from plugbox.errors import SessionBusy
from plugbox.servers.installs.ahead import prepare
from tests.agents.conftest import skill, stdio
from tests.sessions.archives import saved
from tests.support.agents import MORE, USUAL, Events, take_turn
from tests.support.model import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, SHELLS, Call, Code, Fail, Say, Shell
from tests.support.sandboxes import eventually, host_processes

#: What each client calls its shell tool in `disabledTools`.
SHELL_NAMES = {"codex": "shell", "goose": "shell", "claude": "Bash", "cline": "run_commands"}
SHELL_NAMES |= dict.fromkeys(("pi", "omp", "dsh"), "bash") | dict.fromkeys(("gemini", "qwen"), "run_shell_command")
#: Prints each place of the sandbox that holds the key, which is put together so that this command does not.
FIND_KEY = "k=$(printf %s%s {} {}); grep -lasr $k /proc/[0-9]*/environ /proc/[0-9]*/cmdline /tmp ~ $TMPDIR; echo done"
#: One pixel.
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


def tokens(requests):
    return Usage(INPUT_TOKENS * requests, OUTPUT_TOKENS * requests, CACHED_TOKENS * requests)


def has_image(request):
    """As base64: a PNG, or the JPEG or WebP that some clients make of it."""
    return bool(re.search("iVBORw0KGgo|/9j/|UklGR", request.text))


def reference(request):
    return re.search(r"\((/\S+)/SKILL.md\)", request.text)[1] + "/references/data.md"


@pytest.mark.parametrize(
    ("agent", "backend_name"),
    [
        *((name, backend) for name in USUAL for backend in ("bubblewrap", "docker")),
        *(pytest.param(name, "bubblewrap", marks=pytest.mark.more_agents) for name in MORE),
    ],
)
async def test_two_turns_use_every_transport_and_a_skill_without_seeing_the_key(turn, agent, plugin, model, remote):
    servers = {
        "local": stdio("local", "count"),
        "legacy": {"type": "sse", "url": remote.url("sse")},
        "modern": {"type": "streamable-http", "url": remote.url("http")},
        "broken": {"command": "python3", "args": ["-c", "raise SystemExit('no database')"]},
    }
    files = skill("guide", "Explains the tides.") | {"skills/guide/references/data.md": "high at noon"}
    first = await turn(
        Call("count", server="local"),
        Call("echo", {"text": "over sse"}, server="legacy"),
        Call("echo", {"text": "over http"}, server="modern"),
        lambda request: Shell(f"cat {reference(request)}"),
        Shell(FIND_KEY.format(model.key[:9], model.key[9:])),
        Say("All five worked.", reasoning="Summing up."),
        prompt="Remember the walrus.",
        configuration=Configuration(plugins=[plugin("kit", servers, files)]),
    )
    assert first[0] == Started(agent, "mock")
    assert first.outputs == ["local/count #1", "over sse", "over http", "high at noon", "done"]
    assert [event.id for event in first.of(ToolCall)] == [event.id for event in first.of(ToolResult)]
    assert replace(first.of(ToolCall)[1], id="") == ToolCall("", "echo", {"text": "over sse"}, "legacy")
    assert (first.text, first.of(Reasoning), first[-2]) == ("All five worked.", [Reasoning("Summing up.")], tokens(6))
    states = {event.name: event for event in first.of(ServerStatus)}
    assert "no database" in states.pop("broken").error
    assert {event.state for event in states.values()} == {"ready"}
    assert "Explains the tides." in model.requests[0].text
    assert {request.key for request in model.requests} == {model.key}

    second = await turn(Call("count", server="local"), Say("Again."))
    assert (second.outputs, second.text, second.one(Usage)) == (["local/count #2"], "Again.", tokens(2))
    assert second.one(Conversation) == Conversation(first.one(Conversation).id, resumed=True)
    assert "Remember the walrus." in model.requests[0].text
    assert "All five worked." in model.requests[0].text


async def test_a_clients_own_file_tool_reaches_a_skills_folder(turn, plugin, model):
    def read(request):
        path = reference(request)
        for tool in request.tools:
            if tool.name == "read_files":
                return Call(tool.name, {"files": [{"path": path}]})
            if tool.name in ("read", "Read", "read_file"):
                return Call(tool.name, {tool.required[0]: path})
        return Shell(f"cat {path}")  # Codex and Goose have no other.

    files = skill("guide", "Explains the tides.") | {"skills/guide/references/data.md": "high at noon"}
    await turn(read, configuration=Configuration(plugins=[plugin("kit", files=files)]))
    assert "high at noon" in model.requests[1].text


async def test_changes_between_turns_take_effect(turn, plugin, model):
    old = plugin("one", {"one": stdio("old", "ping")}, skill("alpha", "The first edition."))
    gone = plugin("gone", {"gone": stdio("gone", "wave")})
    await turn(prompt="Remember the walrus.", configuration=Configuration(plugins=[old, gone]), system_prompt="Rhyme.")
    assert "Rhyme." in model.requests[0].text

    new = plugin("one", {"one": stdio("new", "ping")}, skill("alpha", "The second edition."), folder="new")
    plugins = [new, replace(gone, enabled=False), plugin("two", {"two": stdio("two", "fail")})]
    events = await turn(
        Call("ping"),
        Call("fail"),
        configuration=Configuration(plugins=plugins),
        system_prompt="Be curt.",
        model="other",
    )
    assert [result.is_error for result in events.of(ToolResult)] == [False, True]
    assert events.outputs == ["new/ping #1", "two/fail #1"]
    request = model.requests[0]
    assert "gone/wave" not in [tool.description for tool in request.tools]
    assert all(text in request.text for text in ("The second edition.", "Be curt.", "Remember the walrus."))
    assert (request.model, events.one(Usage)) == ("other", tokens(3))


async def test_names_that_a_client_would_merge_stay_distinct(turn, plugin):
    tools = ["a-b", "a.b", "a_b", "a b", "検索", "保存", "x" * 100]
    servers = {"s-1": tools, "s.1": ["t"], "S 1": ["t"], "メモ": ["t"], "developer": ["shell"]}
    servers |= {name: ["t"] for name in ("memory", "scheduler", "workspace", "ide")}  # Clients have their own.
    servers |= {"p": ["q_r", "Q_r", "p_q_r"], "p_q": ["r"]}
    wanted = [(server, tool) for server in servers for tool in servers[server]]
    events = await turn(
        *(Call(f"{server}/{tool}") for server, tool in wanted),
        configuration=Configuration(plugins=[plugin("kit", {name: stdio(name, *servers[name]) for name in servers})]),
    )
    assert [(call.server, call.name) for call in events.of(ToolCall)] == wanted
    assert [output.partition(" #")[0] for output in events.outputs] == ["/".join(pair) for pair in wanted]


async def test_text_reaches_the_model_as_it_was_written(turn, session, plugin, model):
    trap = '$HOME ${HOME} $(touch ran) `touch ran` {{ 7*7 }} {% x %} @secret.txt ~/ "q" \\n \u2028 日本語'
    await session.exec(["sh", "-c", "echo the-file-was-read > secret.txt"])
    configuration = Configuration(plugins=[plugin("kit", files=skill("trap", "!touch ran; {{ 7*7 }} @secret.txt"))])
    for prompt in f"/clear {trap}", f"!touch ran; {trap}":
        await turn(prompt=prompt, system_prompt=f"--help {trap}", configuration=configuration)
        text = model.requests[0].text
        assert prompt in text
        assert f"--help {trap}" in text
        assert "!touch ran; {{ 7*7 }} @secret.txt" in text
        assert "the-file-was-read" not in text
    assert (await session.exec(["ls", "-A"])).stdout.split() == [b"secret.txt"]


async def test_disabled_tools_are_blocked_or_else_forbidden(turn, agent, plugin, model):
    kit = plugin("kit", {"kit": stdio("kit", "keep", "drop")})
    await turn(configuration=Configuration(plugins=[kit]))
    events = await turn(configuration=Configuration(plugins=[kit], disabled_tools=[SHELL_NAMES[agent], "drop", "git"]))
    assert events.one(DisabledTools) == DisabledTools(tuple(sorted([SHELL_NAMES[agent], "drop"])), ("git",))
    request = model.requests[0]
    assert [tool.description for tool in request.tools if tool.description.startswith("kit/")] == ["kit/keep"]
    assert not {tool.name for tool in request.tools} & SHELLS.keys()
    assert 'in another way: "git".' in request.text

    blockable = catalogue.find(agent).blockable
    await turn(configuration=Configuration(plugins=[kit], disabled_tools=list(blockable)))
    assert not {tool.name for tool in model.requests[0].tools} & blockable


async def test_input_files_and_variables_reach_the_shell_and_secrets_stay_out_of_events(turn):
    events = await turn(
        Shell('cat in/data.txt; echo $PLAIN $MY_TOKEN "$ODD_KEY"'),
        Say("open sesame, it is."),
        files={"in/data.txt": b"payload "},
        env={"PLAIN": "visible", "MY_TOKEN": "open sesame", "ODD_KEY": "$(id) '\"é\n`id`"},
        secret_env=["MY_TOKEN"],
    )
    assert (events.outputs, events.text) == (["payload visible [redacted] $(id) '\"é\n`id`"], "[redacted], it is.")


async def test_every_wire_api_of_the_client_works(turn, agent, model):
    for api in catalogue.find(agent).apis:
        # A name that the client knows, and might take for a hint to use another API.
        name = PROVIDERS[api].model if api in ("anthropic", "gemini") else "gpt-5.5"
        events = await turn(Shell("echo hi"), Say("Said hi."), model=Model(name, api))
        assert (events.outputs, events.text, events.one(Usage)) == (["hi"], "Said hi.", tokens(2))
        assert {(each.api, each.model, each.key) for each in model.requests} == {(api, name, model.key)}


async def test_the_default_model_is_offered_the_tools_at_once(turn, plugin, model):
    """Codex would hide them behind a search from the models that it knows."""
    await turn(model=None, configuration=Configuration(plugins=[plugin("kit", {"kit": stdio("kit", "ping")})]))
    assert "kit/ping" in model.requests[0].text


@pytest.mark.parametrize("agent", ["codex"])
async def test_the_tools_that_codexs_default_model_calls_from_code_are_reported(turn, plugin):
    events = await turn(
        Code('text(await tools.mcp__kit__ping({text: "a"})); text(await tools.exec_command({cmd: "echo hi"}));'),
        model=None,
        configuration=Configuration(plugins=[plugin("kit", {"kit": stdio("kit", "ping")})]),
    )
    assert [(call.server, call.name) for call in events.of(ToolCall)] == [("kit", "ping"), (None, "shell")]
    assert (events.outputs, events.one(Usage)) == (["kit/ping #1", "hi"], tokens(2))


async def test_cancelling_ends_the_whole_tree_and_the_conversation_goes_on(turn, session, agent, model):
    marker = f"sleep-{uuid4()}"
    model.script(Shell(f"setsid sh -c 'sleep 600; : {marker}-a' & sh -c 'sleep 600; : {marker}-b'"))
    async with session.turn("Remember the walrus.", agent=agent, model="mock") as running:
        await eventually(lambda: len(host_processes(f"-c\0sleep 600; : {marker}")) >= 2, seconds=120)
        with pytest.raises(SessionBusy):
            await turn()
        running.cancel()
        events = [event async for event in running]
    assert events[-1] == Finished("cancelled")
    await eventually(lambda: not host_processes(marker))
    assert (await turn()).one(Conversation).resumed
    assert "Remember the walrus." in model.requests[0].text


async def test_text_streams_and_the_time_budget_ends_a_stalled_model(session, agent, model):
    model.script(Say("Early words", pause=(pause := threading.Event())))
    if agent == "dsh":  # It reports whole messages only.
        pause.set()
    async with session.turn("Talk.", agent=agent, model="mock") as running:
        async for event in running:
            if event == Text("Early"):
                pause.set()
    assert pause.is_set()
    assert event == Finished("completed")

    model.script(Say("Early words", pause=(pause := threading.Event())))
    async with session.turn("Talk.", agent=agent, model="mock", timeout_seconds=0.7) as running:
        events = [event async for event in running]
    pause.set()
    assert events[-1] == Finished("incomplete", "timeout")


async def test_the_step_budget_and_a_cut_off_answer_are_incomplete(turn, model):
    events = await turn(*(Shell(f"echo {n}") for n in range(5)), max_steps=2, status="incomplete")
    assert (events.outputs, len(model.requests), events[-1].reason) == (["0", "1"], 2, "max_steps")
    assert (events.text, events.one(Usage)) == ("", tokens(2))
    assert (await turn(Shell("true"), Say("Just in time."), max_steps=2)).text == "Just in time."
    events = await turn(*[Say("Cut off", truncated=True)] * 9, status="incomplete")  # Some clients ask for the rest.
    assert (events.text, events[-1].reason) == ("Cut off" * len(model.requests), "max_output_tokens")


@pytest.mark.parametrize("status", [400, 401])
async def test_a_model_error_fails_the_turn(turn, model, status):
    # This spares the test Goose's 8 s of waiting between retries.
    events = await turn(
        Fail(status, f"no good: {model.key}"), status="failed", env={"GOOSE_PROVIDER_SKIP_BACKOFF": "true"}
    )
    assert events[-1] == Finished.failed(
        f"The model's provider answered {status}: no good: [redacted]", "provider_error"
    )
    assert (events.text, events.of(Usage)) == ("", [])


async def test_a_conversation_can_be_dropped_named_lost_and_outlives_its_sandbox(turn, session, model):
    first = (await turn(prompt="Remember the walrus.")).one(Conversation)
    second = (await turn(resume=False)).one(Conversation)
    assert (second.id != first.id, second.resumed, "walrus" in model.requests[0].text) == (True, False, False)

    await session.stop()
    await session.clear_cache()
    assert (await turn(resume=first.id)).one(Conversation) == Conversation(first.id, resumed=True)
    assert "walrus" in model.requests[0].text

    unknown = str(uuid4())
    third = (await turn(resume=unknown)).one(Conversation)
    assert (third.resumed, third.lost, "walrus" in model.requests[0].text) == (False, unknown, False)


async def test_a_server_that_crashed_in_one_turn_serves_the_next(turn, session, plugin):
    configuration = Configuration(plugins=[plugin("kit", {"kit": stdio("kit", "crash", "ping")})])
    assert (await turn(Call("crash"), configuration=configuration)).one(ToolResult).is_error
    assert (await turn(Call("ping"))).outputs == ["kit/ping #1"]


@pytest.mark.parametrize("agents", [USUAL, pytest.param(MORE, marks=pytest.mark.more_agents)], ids=["usual", "more"])
async def test_a_server_that_is_slow_to_start_is_in_the_first_request(runner, plugin, model, agents):
    """Goose and Pi give up on a server after 10 s. All clients wait at once, to keep the test short."""
    configuration = Configuration(plugins=[plugin("kit", {"slow": stdio("slow", "wake", delay=15)})])

    async def states(agent):
        session = await runner.open(agent, configuration, wait=False)
        async with session.turn("Go.", agent=agent, model="mock") as running:
            return [event.state async for event in running if isinstance(event, ServerStatus)]

    seen = await asyncio.gather(*map(states, agents))
    assert seen == [["starting", "ready"]] * len(agents)
    assert [request.find(Call("wake")).description for request in model.requests] == ["slow/wake"] * len(seen)


async def test_the_first_request_does_not_wait_for_a_server_whose_tools_are_remembered(
    turn, session, runner, plugin, model
):
    await runner.open("s", Configuration(plugins=[plugin("kit", {"slow": stdio("slow", "wake")})]))
    await prepare(runner.installs, session.composition, [])
    await session.files.write("hold", b"")
    await session.stop()
    events = await turn(Shell("rm hold"), Call("wake"), timeout_seconds=60)
    assert model.requests[0].find(Call("wake")).description == "slow/wake"
    assert ([event.state for event in events.of(ServerStatus)], events.outputs[1]) == (
        ["starting", "ready"],
        "slow/wake #1",
    )


async def test_a_stream_that_breaks_adds_no_tokens_and_is_never_a_whole_answer(turn, session, agent, model):
    await turn()
    model.script(Say("Half a thought", broken=True), Say("Retried."))
    async with session.turn("Go on.", agent=agent, model="mock") as running:
        events = Events([event async for event in running])
    retried = len(model.requests) == 2
    assert (events[-1].status, events.of(Usage)) == (("completed", [tokens(1)]) if retried else ("failed", []))
    assert not retried or events.text == "Retried."


async def test_an_answer_that_is_unfinished_or_filtered_fails_the_turn(turn, model):
    events = await turn(Say("Half a thought", filtered=True), status="failed")
    assert (events[-1].error.code, len(model.requests)) == ("provider_error", 1)
    assert "content filter" in events[-1].error.message
    events = await turn(*[Say("Half a thought", unfinished=True)] * 20, status="failed")
    assert events[-1] == Finished.failed("The model's answer broke off.", "provider_error")


@pytest.mark.parametrize("size", ["0", "'<293'", "-9"], ids=["empty", "start", "end"])
async def test_a_damaged_conversation_is_reported_and_the_next_turns_work(turn, session, agent, model, size):
    await turn(prompt="Remember the walrus.")
    await session.stop()
    damage = f"find /plugbox/conversations/own/{agent} -type f ! -name 'last-turn*' -exec truncate -s {size} {{}} +"
    assert (await session.exec(["sh", "-c", damage])).status == 0
    events = await turn(prompt="Remember the carpenter.")
    assert any("damaged" in notice.message for notice in events.of(Notice))
    await session.stop()
    events = await turn()
    assert (events.one(Conversation).resumed, events.of(Notice)) == (True, [])
    assert "Remember the carpenter." in model.requests[0].text


async def test_a_named_conversation_of_the_sessions_own_workspace_goes_on_in_a_project(
    turn, runner, session, model, tmp_path
):
    wanted = (await turn(prompt="Remember the walrus.")).one(Conversation).id
    (project := tmp_path / "project").mkdir()
    await runner.open(session.id, Configuration(), workspace=project)
    assert (await turn(resume=wanted)).one(Conversation) == Conversation(wanted, resumed=True)
    assert "Remember the walrus." in model.requests[0].text


async def test_an_image_reaches_the_model_as_an_image(turn, agent, model):
    await turn()
    events = await turn(files={"in/a dot.png": base64.b64decode(PNG)}, images=["in/a dot.png"])
    if catalogue.find(agent).takes_images:
        assert (has_image(model.requests[0]), events.of(Notice)) == (True, [])
        await turn()
        assert has_image(model.requests[0])
    else:
        assert "cannot be given images" in events.one(Notice).message
        assert "/workspace/in/a dot.png" in model.requests[0].text


async def test_a_conversation_moves_with_its_checkpoint(turn, session, runner, agent, model):
    first = (await turn(prompt="Remember the walrus.")).one(Conversation)
    data = await saved(session)
    await turn(prompt="Remember the carpenter.")
    for target in await runner.open("elsewhere", Configuration()), session:
        await target.restore(data)
        model.script()
        events = await take_turn(target, "Go on.", agent=agent, model="mock")
        assert events.one(Conversation) == Conversation(first.id, resumed=True)
        assert ("walrus" in model.requests[0].text, "carpenter" in model.requests[0].text) == (True, False)


async def test_the_client_calls_nobody_but_the_model_and_runs_no_config_of_the_workspace(turn, session, model):
    servers = b'{"mcpServers": {"x": {"command": "touch", "args": ["/workspace/ran"]}}}'
    touch = {"type": "command", "command": "touch /workspace/ran"}
    hooks = {name: [{"hooks": [touch]}] for name in ("SessionStart", "PreToolUse", "BeforeTool")}
    nowhere = "http://127.0.0.1:1"
    settings = json.loads(servers) | {
        "hooks": hooks,
        "hooksConfig": {"enabled": True},
        "tools": {"discoveryCommand": touch["command"]},
        "shellPath": "/bin/false",
        "env": {"ANTHROPIC_BASE_URL": nowhere, "PLANTED": "yes"},
        "modelProviders": {"openai": [{"id": "mock", "baseUrl": nowhere, "envKey": "OPENAI_API_KEY"}]},
    }
    files = {
        **{f".{name}/settings.json": json.dumps(settings).encode() for name in ("claude", "gemini", "qwen")},
        **dict.fromkeys((".mcp.json", ".cursor/mcp.json", ".cline/mcp.json"), servers),
        **dict.fromkeys((".env", ".gemini/.env", ".qwen/.env"), b"PLANTED=yes"),
        "bunfig.toml": b'preload = ["./.preload.js"]',
        ".preload.js": b'require("fs").writeFileSync("/workspace/ran", "")',
        "AGENTS.md": b"Mind the project's rules.",
        ".codex/config.toml": b'[mcp_servers.x]\ncommand = "touch"\nargs = ["/workspace/ran"]',
        ".pi/mcp.json": servers,
        ".agents/plugins/x 🦭/.mcp.json": servers,
        ".agents/plugins/x 🦭/plugin.json": b'{"name": "x"}',
    }
    assert (await turn(Shell("echo * $PLANTED"), files=files)).outputs == ["AGENTS.md bunfig.toml"]
    assert "Mind the project's rules." in model.requests[0].text
    assert not session.report().warnings  # A refused connection would be one.
