import pytest

from plugbox.agents import catalogue
from plugbox.agents.events import Finished, Text
from plugbox.agents.model import resolve
from plugbox.api.gateway.poll import poll
from plugbox.api.gateway.request import GatewayTurn, ModelAuth, model_of
from tests.worker.conftest import begin, rows  # noqa: F401

URL = "https://models.example/api/v1"


@pytest.mark.parametrize(
    ("agent", "provider", "model", "auth", "api"),
    [
        ("codex", "tokenrouter", "claude-x", {}, "responses"),
        ("goose", "tokenrouter", "claude-x", {"wire_api": "responses"}, "chat"),
        ("goose", "anthropic", "x", {}, "anthropic"),
        ("pi", "tokenrouter", "claude-x", {}, "anthropic"),
        ("pi", "tokenrouter", "x", {"wire_api": "responses"}, "chat"),
        ("pi", "tokenrouter", "anthropic/claude-x", {}, "anthropic"),
        ("pi", "tokenrouter", "openai/gpt-5.2", {"base_url": URL.removesuffix("v1")}, "responses"),
        ("claude", "tokenrouter", "x", {}, "anthropic"),
        ("gemini", "google", "x", {}, "gemini"),
        ("qwen", "openai", "gpt-5.2", {}, "chat"),
        ("dsh", "openai", "gpt-5.2", {}, "responses"),
        ("pi", "azure", "x", {}, "responses"),
        ("pi", "openai-api", "claude-x", {}, "chat"),
        (
            "pi",
            "openai-api",
            "x",
            {"api_format": "responses", "full_url": "1", "base_url": f"{URL}/responses"},
            "responses",
        ),
    ],
)
def test_the_provider_picks_the_api_and_the_request_keeps_its_own_key(agent, provider, model, auth, api):
    turn = GatewayTurn(
        prompt="hi",
        backend=agent,
        provider=provider,
        model=model,
        auth=ModelAuth(**{"api_key": "theirs", "base_url": URL} | auth),
    )
    upstream = resolve(model_of(turn), catalogue.find(agent).apis, {"OPENAI_API_KEY": "the operator's"})
    assert (upstream.api, upstream.base_url, upstream.key, upstream.trusted) == (api, URL, "theirs", False)


async def test_a_long_transcript_is_done_only_with_its_last_page(rows):  # noqa: F811
    turn = await begin(rows)
    await turn.append(*[Text("x" * 100_000)] * 30, Finished("incomplete", "max_output_tokens"))
    answers = [await poll(turn, 0)]
    while not answers[-1]["done"]:
        answers.append(await poll(turn, answers[-1]["n_total"]))
    assert len(answers) > 1 and sum(len(answer["events"]) for answer in answers) == answers[-1]["n_total"] == 31
    assert {answer["status"] for answer in answers[:-1]} == {"running"}
    assert (answers[-1]["status"], answers[-1]["reason"]) == ("incomplete", "max_output_tokens")
    assert (await poll(turn, 99))["n_total"] == 31
