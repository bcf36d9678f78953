"""What an operator sees of a worker: traces at a collector, and metrics in a real Prometheus."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from itertools import count

import httpx
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from plugbox.settings import Network
from tests.api.conftest import WITH_NOTES, S, call, data_of
from tests.gate.servers import Web
from tests.support.agents import client_path
from tests.support.model import OUTPUT_TOKENS, Call, Say, Shell
from tests.support.needs import ROOT, tool
from tests.support.sandboxes import eventually
from tests.support.worker import TOKEN, ok

MONITORING = ROOT / "deploy/monitoring"
TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def start(start_worker, model):
    def start(**env):
        env |= {"PATH": client_path(), "OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key}
        return start_worker(env, network=Network(policy="none"))

    return start


def take_turn(worker, model, **headers):
    """A turn with three model requests, one tool call, and one request that the gate refuses."""
    model.script(Call("add", {"text": "private-note"}, server="notes"), Shell("curl -s http://a.test"), Say("Done."))
    turn = {"prompt": "private-prompt", "agent": "pi", "model": "mock", "configuration": WITH_NOTES}
    events = list(
        data_of(worker.http.post(f"{S}/turns", json=turn, headers={"Accept": "text/event-stream", **headers}))
    )
    assert events[-1]["status"] == "completed"


def test_a_trace_continues_the_callers_and_holds_no_prompt_or_secret(start, model):
    with Web() as collector:
        worker = start(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.port}")
        take_turn(worker, model, traceparent=f"00-{TRACE}-{CALLER}-01")
        ok(worker.http.get("/healthz"))
        assert worker.http.get("/private-path?private-query", headers={"traceparent": "nonsense"}).status_code == 404
        assert worker.stop() == 0
        bodies = [seen.body for seen in collector.seen if seen.target == "/v1/traces"]
    batches = [batch for body in bodies for batch in ExportTraceServiceRequest.FromString(body).resource_spans]
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    ours = {span.span_id.hex(): span for span in spans if span.trace_id.hex() == TRACE}
    [request] = [span for span in ours.values() if span.parent_span_id.hex() not in ours]
    assert (request.name, request.parent_span_id.hex()) == ("POST /runner/v1/sessions/{id}/turns", CALLER)
    assert {"sandbox start", "turn", "model request", "tools/call add"} <= {span.name for span in ours.values()}
    assert [span.name for span in spans if span.trace_id.hex() != TRACE] == ["GET"]
    assert not re.search(f"private-|{TOKEN}|{model.key}".encode(), b"".join(bodies))


async def test_a_collector_that_is_away_costs_only_log_lines(start_worker):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
        }
        worker = start_worker(env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"})
        ok(worker.http.put(S, json=WITH_NOTES))
        await eventually(lambda: "traces_not_sent" in worker.log)
        assert call(worker, "notes", "add", text="x") == "Saved note 1."
        assert worker.stop() == 0
    assert all(json.loads(line) for line in worker.log.splitlines())


def test_a_protocol_that_is_not_spoken_is_refused_at_the_start(cli):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4317", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    assert "http/protobuf" in cli("serve", "--port", "0", env=env | {"PLUGBOX_POOL_SIZE": "0"}, status=1).stderr


def test_tokens_tool_calls_refusals_and_starts_are_counted(start, model):
    take_turn(worker := start(), model)
    call(worker, "notes", "list")
    families = text_string_to_metric_families(text := worker.http.get("/metrics").text)
    values = {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
    assert values["plugbox_tokens_total", "pi", "output"] == 3 * OUTPUT_TOKENS
    assert values["plugbox_tool_calls_total", "agent", "ok"] == values["plugbox_tool_calls_total", "caller", "ok"] == 1
    assert values["plugbox_connections_total", "refused", "proxy"] == 1
    assert (values["plugbox_sandbox_starts_total", "false"], values["plugbox_sandbox_starts_total", "true"]) == (1, 0)
    assert "notes" not in text and "a.test" not in text


async def test_spares_are_counted(start_worker):
    worker = start_worker(pool_size=1)
    await eventually(lambda: 'plugbox_spares{kind="bare"} 1.0' in worker.http.get("/metrics").text)
    ok(worker.http.put(S, json={}))
    assert 'plugbox_sandbox_starts_total{spare="true"} 1.0' in worker.http.get("/metrics").text


@pytest.fixture
def prometheus(tmp_path):
    """Starts a Prometheus that scrapes an address as docs/monitoring.md says, and returns a function to query it."""
    program, started = tool("monitoring/conda/bin/prometheus"), []

    def start(target):
        [example] = re.findall(r"(?ms)^```yaml\n(.*?)^```", (ROOT / "docs/monitoring.md").read_text())
        config = yaml.safe_load(example) | {"global": {"scrape_interval": "200ms"}}
        config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
        [job] = config["scrape_configs"]
        job["static_configs"] = [{"targets": [target]}]
        (tmp_path / job["authorization"]["credentials_file"]).write_text(TOKEN)
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        started.append(subprocess.Popen([program, f"--web.listen-address={address}"], cwd=tmp_path))

        def query(expression):
            with suppress(httpx.TransportError):
                answer = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
                return answer.status_code != 503 and ok(answer)["data"]["result"]

        return query

    yield start
    for process in started:
        process.kill()
        process.wait()


async def test_every_query_of_the_dashboard_and_the_alerts_finds_data(start, model, prometheus):
    query = prometheus((worker := start()).url.removeprefix("http://"))
    take_turn(worker, model)
    await eventually(lambda: query("count_over_time(plugbox_tokens_total[1m]) > 1"), 60)
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            series = query(target["expr"].replace("$worker", ".*").replace("$__rate_interval", "1m"))
            assert series and set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == series[0]["metric"].keys(), (
                target
            )
    [group] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        assert query(rule["expr"]) == [], rule
        assert all(query(name) for name in re.findall(r"plugbox_\w+", rule["expr"])), rule
    worker.stop()
    await eventually(lambda: query(group["rules"][0]["expr"]))


async def test_each_other_alerts_condition_holds_on_a_worker_in_trouble(prometheus):
    rising = ['requests_total{status="503"}', 'turn_seconds_count{status="failed"}', "log_lines_dropped"]
    rising.append('failures_total{event="sandbox_ended"}')
    scrapes = count()

    def in_trouble(handler):
        values = dict.fromkeys(rising, next(scrapes)) | {"sandboxes": 95, "sandboxes_limit": 100}
        handler.answer("".join(f"plugbox_{name} {value}\n" for name, value in values.items()).encode())

    [group] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    with Web() as worker:
        worker.pages["/metrics"] = in_trouble
        query = prometheus(f"127.0.0.1:{worker.port}")
        await eventually(lambda: all(query(rule["expr"]) for rule in group["rules"][1:]), 60)
