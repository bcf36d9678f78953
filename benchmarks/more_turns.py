"""The measure of `turns`, for the clients of `scripts/install-tools more-agents`.

The bare Cline and DeepSeek Harness start a new conversation each time, which is less work than resuming one.
"""

import json

from benchmarks.harness import Result
from benchmarks.turns import HOME, compare

#: Each round starts each client twice, for seconds.
_MOST_ROUNDS = 2


def measure(rounds: int) -> list[Result]:
    clients = {"claude": _claude, "gemini": _gemini, "qwen": _qwen, "cline": _cline, "omp": _omp, "dsh": _dsh}
    return compare(min(rounds, _MOST_ROUNDS), "more-agents", clients)


def _servers(server: str, **more) -> dict:
    return {"mcpServers": {"everything": {"command": "node", "args": [server], **more}}}


def _commands(command: str, resume: str, files: dict) -> tuple[str, str, dict[str, str]]:
    return (
        f"{command} 'Say hello.'",
        f"{command} 'Say hello.' {resume}",
        {path: json.dumps(it) for path, it in files.items()},
    )


def _claude(server: str, url: str):
    command = (
        f"CLAUDE_CONFIG_DIR={HOME} ANTHROPIC_BASE_URL={url.removesuffix('/v1')} ANTHROPIC_API_KEY=key "
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 ENABLE_TOOL_SEARCH=false "
        f"claude --mcp-config {HOME}/mcp.json --model mock --print"
    )
    return _commands(command, "--continue", {"mcp.json": _servers(server)})


def _gemini(server: str, url: str):
    settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": False}}
    command = (
        f"GEMINI_CLI_HOME={HOME} GEMINI_CLI_TRUST_WORKSPACE=true GOOGLE_GEMINI_BASE_URL={url} GEMINI_API_KEY=key "
        "gemini --yolo --model mock --prompt"
    )
    return _commands(command, "--resume latest", {".gemini/settings.json": settings | _servers(server)})


def _qwen(server: str, url: str):
    command = (
        f"QWEN_HOME={HOME} OPENAI_BASE_URL={url} QWEN_USAGE_STATISTICS_ENABLED=false QWEN_CODE_LEGACY_MCP_BLOCKING=1 "
        f"qwen --yolo --mcp-config {HOME}/mcp.json --auth-type openai --model mock --prompt"
    )
    return _commands(command, "--continue", {"mcp.json": _servers(server, alwaysLoadTools=True)})


def _cline(server: str, url: str):
    route = {"provider": "openai-compatible", "model": "mock", "baseUrl": url, "apiKey": "key"}
    entry = {"settings": route, "tokenSource": "manual", "updatedAt": "2026-01-01T00:00:00Z"}
    files = {
        "data/settings/providers.json": {"version": 1, "providers": {"openai-compatible": entry}},
        "data/settings/cline_mcp_settings.json": _servers(server),
    }
    command = (
        f"CLINE_DIR={HOME} CLINE_SESSION_BACKEND_MODE=local CLINE_TELEMETRY_DISABLED=1 CLINE_NO_AUTO_UPDATE=1 "
        "E2E_TEST=true cline --json --act --provider openai-compatible --model mock"
    )
    return _commands(command, "", files)


def _omp(server: str, url: str):
    provider = {"baseUrl": url, "api": "openai-completions", "apiKey": "key", "models": [{"id": "mock"}]}
    files = {"models.yml": {"providers": {"mock": provider}}, "mcp.json": _servers(server)}
    return _commands(f"PI_CODING_AGENT_DIR={HOME} omp --model mock/mock --no-title --print", "--continue", files)


def _dsh(server: str, url: str):
    provider = {"api": "openai-completions", "baseURL": url, "apiKeyEnv": "OPENAI_API_KEY", "models": [{"id": "mock"}]}
    config = {"serverName": "everything", "transport": "stdio", "command": "node", "args": [server]}
    patch = [
        {"id": "llm-pi-ai", "config": {"providers": {"mock": provider}}},
        {"id": "agent-default-model", "config": {"provider": "mock", "model": "mock"}},
        {"id": "session-title-llm", "disabled": True},
        {"insert": [{"id": "everything", "name": "@deepseek-ai/dsh-mcp-client", "config": config}]},
    ]
    runtime = "$(dirname $(realpath $(command -v dsh)))/../lib/*/site-packages/deepseek_harness_runtime/runtime"
    command = f"DSH_HOME={HOME} {runtime}/*-linux-*64 --profile headless --patch {HOME}/patch.yml"
    return _commands(command, "", {"patch.yml": patch})
