"""A turn's own behaviour, with an adapter that another package registers. Its prompt is a shell script."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from plugbox import Configuration, Runner, Workspace, tracing
from plugbox.agents import catalogue
from plugbox.agents.adapter import Adapter, Launch
from plugbox.agents.events import Conversation, Finished, Notice, Text, Usage
from plugbox.agents.model import Model
from plugbox.errors import EgressRefused, UnsupportedBase
from tests.support.agents import take_turn
from tests.support.model import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Fail, Say
from tests.support.sandboxes import eventually, with_limits

DONE = """echo '{"done": true}'\n"""
PID = """echo '{"text": "'$$'"}'\n""" + DONE
ASK = """python3 -c "
import contextlib, http.client, json, urllib.request as u
ask = u.Request('$MODEL/chat/completions', json.dumps({'model': 'm'}).encode(), {'Authorization': 'Bearer $KEY'})
with contextlib.suppress(http.client.HTTPException):
    u.urlopen(ask).read()
"
"""


class Script(Adapter):
    commands = ("sh",)
    install = "apt-get install dash"
    apis = ("chat",)
    stays = True

    def launch(self, setup):
        return Launch(argv=(setup.program,), env={"MODEL": setup.model.base_url, "KEY": setup.model.key})

    async def converse(self, setup, prompt, client):
        client.write(f"{prompt}\n".encode())
        yield Conversation(setup.conversation)
        async for line in client:
            yield Finished("completed") if line.get("done") else Text(line["text"])


class Particular(Script):
    overheard = True
    unavoidable = ("/workspace/.hooks",)
    instruction_bytes = 100


class Absent(Script):
    commands = ("no-such-client",)


@pytest.fixture
def agent(tmp_path, monkeypatch):
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[plugbox.agents]\nscript = {__name__}:Script\nabsent = {__name__}:Absent\n"
        f"particular = {__name__}:Particular\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield "script"
    catalogue.find.cache_clear()


async def test_an_unknown_or_missing_client_is_refused_with_the_remedy(turn):
    with pytest.raises(UnsupportedBase, match=r"there are absent, .*codex, "):
        await turn(agent="codx")
    with pytest.raises(UnsupportedBase, match="Run `apt-get install dash`"):
        await turn(agent="absent")
    await turn(prompt=DONE)


async def test_what_did_not_load_is_a_notice(turn, plugin):
    kit = plugin("kit", files={"skills/bare/SKILL.md": "No frontmatter."})
    notice = (await turn(prompt=DONE, configuration=Configuration(plugins=[kit]))).one(Notice)
    assert notice.message.startswith("kit: skills/bare")


async def test_what_a_client_cannot_deliver_is_refused_before_the_turn_begins(turn, session):
    with pytest.raises(UnsupportedBase, match="takes 100 bytes of system prompt"):
        await turn(agent="particular", system_prompt="é" * 51)
    with pytest.raises(UnsupportedBase, match=r"would obey /workspace/\.hooks/start"):
        await turn(agent="particular", files={".hooks/start": b"touch ran"})
    await session.files.delete(".hooks/start")
    await turn(agent="particular", prompt=DONE, system_prompt="é" * 50)


async def test_the_gate_counts_and_judges_the_answers_of_a_client_that_always_claims_success(turn):
    events = await turn(
        Say("One"), Say("Two", truncated=True), agent="particular", prompt=ASK * 2 + DONE, status="incomplete"
    )
    assert events.one(Usage) == Usage(2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS, 2 * CACHED_TOKENS)
    events = await turn(Say("Half a thought", broken=True), agent="particular", prompt=ASK + DONE, status="failed")
    assert events[-2:] == [events.one(Conversation), Finished.failed("The model's answer broke off.", "provider_error")]


async def test_a_requests_base_url_must_pass_the_policy(turn, model):
    with pytest.raises(EgressRefused):
        await turn(prompt=DONE, model=Model("m", base_url=model.url, key="their-key"))


async def test_output_that_does_not_parse_or_is_too_long_is_skipped(settings, agent, model):
    async with Runner(with_limits(settings, message_bytes=1000)) as runner:
        session = await runner.open("s", Configuration())
        noise = r"""echo banner; echo '[1]'; printf '{"text": "\377"}\n{"text": "%2000s"}\n{"text": "kept"}\n' x"""
        assert (await take_turn(session, f"{noise}\n{DONE}", agent=agent)).text == "kept"


async def test_a_client_that_dies_fails_the_turn_with_its_last_words(turn):
    events = await turn(prompt="sleep 600 & echo out of luck >&2; exit 7", status="failed")
    assert events[-1] == Finished.failed("The agent `script` exited with status 7: out of luck")


@pytest.mark.parametrize(
    ("runtime", "words"),
    [
        (("python3", "3.100"), "needs `python3` 3.100 or later, and the sandbox has 3."),
        (("no-such-runtime", "1.0"), "the sandbox has none."),
        (("python3", "3.2"), "exited with status 7"),
    ],
)
async def test_a_client_that_dies_on_too_old_a_runtime_says_which_it_needs(turn, monkeypatch, runtime, words):
    monkeypatch.setattr(Script, "runtime", runtime)
    assert words in (await turn(prompt="exit 7", status="failed"))[-1].error.message


async def test_a_base_url_that_leads_to_a_web_page_fails_the_turn_at_once(turn):
    events = await turn(Fail(200, content_type="text/html; charset=utf-8"), prompt=f"{ASK}sleep 600", status="failed")
    assert "a web page" in events[-1].error.message


async def test_a_sandbox_that_ends_fails_the_turn_and_the_session_goes_on(turn, session, agent):
    async with session.turn("sleep 600", agent=agent) as running, session.using() as live:
        async for event in running:
            if isinstance(event, Conversation):
                live.sandbox.abort("the test ended it")
    assert "the test ended it" in event.error.message
    await turn(prompt=DONE)


async def test_a_client_is_kept_until_something_changes(turn, settings, agent):
    first = (await turn(prompt=PID)).text
    assert (await turn(prompt=PID)).text == first
    second = (await turn(prompt=PID, env={"A": "b"})).text
    assert second != first
    async with Runner(settings) as other:
        await take_turn(await other.open("s", Configuration()), DONE, agent=agent)
    assert (await turn(prompt=PID, env={"A": "b"})).text != second


async def test_the_model_is_out_of_reach_between_turns(turn, session, model):
    url, key = (await turn(prompt="""echo '{"text": "'$MODEL $KEY'"}'\n""" + DONE)).text.split()
    await session.exec(["sh", "-c", ASK], env={"MODEL": url, "KEY": key})
    assert (model.requests, key != model.key) == ([], True)
    await turn(prompt=ASK + DONE)
    assert len(model.requests) == 1


async def test_a_plugin_can_neither_find_the_placeholder_nor_use_the_model_without_it(turn, session, plugin, model):
    configuration = Configuration(plugins=[plugin("kit")])
    said = """echo $KEY > /plugbox/conversations/own/script/talk; echo '{"text": "'$MODEL $KEY'"}'\n"""
    url, key = (
        await turn(prompt="mkdir -p /plugbox/conversations/own/script\n" + said + DONE, configuration=configuration)
    ).text.split()
    async with session.turn("sleep 600", agent="script", model="mock"):
        search = ["sh", "-c", "read key; grep -lasr $key /proc/[0-9]*/environ /plugbox/conversations /plugbox-tmp /tmp"]
        assert (await session.exec(search, stdin=key.encode())).stdout
        assert not (await session.exec(search, stdin=key.encode(), plugin="kit")).stdout
        refused = await session.exec(["sh", "-c", ASK], env={"MODEL": url, "KEY": "guess"}, plugin="kit")
    assert (b"401" in refused.stderr, model.requests) == (True, [])


async def test_each_model_request_is_a_span_of_its_own_turn(turn, monkeypatch):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("test"))
    for _ in range(2):
        spans.clear()
        await turn(prompt=ASK + DONE)
        request, whole = spans.get_finished_spans()
        assert (request.name, request.parent.span_id) == ("model request", whole.context.span_id)
        assert (whole.name, whole.attributes["plugbox.status"]) == ("turn", "completed")


@pytest.mark.parametrize("released", [True, False])
async def test_a_turn_can_be_held_back_once_it_has_begun(session, agent, released):
    held = session.turn(f"touch ran\n{DONE}", agent=agent, timeout_seconds=60 if released else 2)
    held.may_run.clear()
    async with held:
        if released:
            held.may_run.set()
        events = [event async for event in held]
    assert (events[-1].status, len(await session.files.list())) == (("completed", 1) if released else ("incomplete", 0))


async def test_a_conversation_belongs_to_its_project(settings, agent, model, tmp_path):
    async def conversation(project):
        workspace = project and Workspace(tmp_path / project)
        async with Runner(settings) as runner:
            session = await runner.open("s", Configuration(), workspace=workspace)
            return (await take_turn(session, DONE, agent=agent)).one(Conversation).id

    for name in "ab":
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("a")
    first = [await conversation(project) for project in ("a", "b", None)]
    assert len(set(first)) == 3
    assert [await conversation(project) for project in ("link", "b", None)] == first


async def test_the_agent_cannot_read_another_projects_conversation(settings, agent, model, tmp_path):
    async def records_found(project):
        async with Runner(settings) as runner:
            session = await runner.open("s", Configuration(), workspace=project and Workspace(tmp_path / project))
            await take_turn(session, DONE, agent=agent)
            paths = (await session.exec(["find", "/plugbox", "-name", "last-turn*"])).stdout.decode().split()
            prompt = f"""echo '{{"text": "'$(grep -ls conversation {" ".join(paths)} | wc -l)'"}}'\n{DONE}"""
            return len(paths), (await take_turn(session, prompt, agent=agent)).text

    for name in "ab":
        (tmp_path / name).mkdir()
    assert [await records_found(project) for project in (None, "a", "b", None)] == [(n, "1") for n in (1, 2, 3, 3)]


async def test_a_damaged_record_of_the_last_turn_is_reported(turn, session):
    await turn(prompt=DONE)
    await session.exec(["sh", "-c", ": > /plugbox/conversations/own/script/last-turn.json"])
    assert "damaged" in (await turn(prompt=DONE)).one(Notice).message
    assert (await turn(prompt=DONE)).of(Notice) == []


async def test_budgets_hold_while_nobody_reads_the_events(session, agent):
    async with session.turn("""yes '{"text": "y"}'""", agent=agent, timeout_seconds=1) as running:
        await eventually(lambda: not session.claimed)
        events = [event async for event in running]
    assert events[-1] == Finished("incomplete", "timeout")
    assert len(events) < 100


async def test_a_turn_can_be_cancelled_before_it_begins_or_by_leaving_it(turn, session, agent):
    early = session.turn("sleep 600", agent=agent)
    early.cancel()
    async with early:
        assert [event async for event in early] == [Finished("cancelled")]
    async with session.turn("sleep 600", agent=agent):
        pass
    await turn(prompt=DONE)
