"""Tasks in 50 sessions, through a rolling restart and 20 kills. It is long, so it runs only when it is named:

scripts/test-kubernetes -s tests/api/cluster/endurance.py
"""

import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from tests.api.cluster.calls import CONFIGURATION
from tests.support.kubernetes import until
from tests.support.model import Say, Shell

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(4 * 3600)]
SESSIONS, KILLS = 50, 20
#: Tasks that are under way at any time, and that complete between two disruptions.
AT_ONCE = 10
TASK = re.compile(r"task-\d+-\d+")


class Script:
    """The model has each task add its name to a file, and counts how often it is asked to begin each."""

    def __init__(self):
        self.begun, self.history = Counter(), {}

    def __call__(self, request):
        *_, task = tasks = TASK.findall(request.text)
        if request.body["input"][-1].get("role") != "user":
            return Say(f"Did {task}")
        self.begun[task] += 1
        self.history[task] = set(tasks)
        return Shell(f"echo {task} >> log")


class Conversation:
    """One session's client. It retries as the SDK does, with the same key, and keeps all that was acknowledged."""

    def __init__(self, number, client, harness):
        self.number, self.client, self.harness = number, client, harness
        self.responses, self.uploads, self.latest = {}, {}, None

    def run_task(self):
        task = f"task-{self.number}-{len(self.responses)}"
        self.uploads[self.client.files.create(file=task.encode(), purpose="user_data").id] = task.encode()
        asked = {"input": task, "metadata": {"harness_id": self.harness}, "extra_headers": {"Idempotency-Key": task}}
        asked["previous_response_id"] = self.latest and self.latest.id
        way = (self._wait, self._poll, self._stream)[(self.number + len(self.responses)) % 3]
        self.latest = self.responses[task] = way(asked)
        return self.latest

    def _wait(self, asked):
        return self.client.responses.create(**asked)

    def _poll(self, asked):
        response = self.client.responses.create(**asked, background=True)
        while response.status in ("queued", "in_progress"):
            time.sleep(1)
            response = self.client.responses.retrieve(response.id)
        return response

    def _stream(self, asked):
        seen = []
        for _ in range(KILLS + 2):
            events = []
            with suppress(openai.APIConnectionError):
                events.extend(self.client.responses.create(**asked, stream=True))
            numbered = [(it.sequence_number, it.type) for it in events]
            assert numbered[: len(seen)] == seen[: len(numbered)], "an event that was seen has changed"
            seen = max(seen, numbered, key=len)
            if events and events[-1].type in ("response.completed", "response.failed"):
                assert numbered == seen
                return self.client.responses.retrieve(events[-1].response.id)
        raise AssertionError("the stream never ended")

    @property
    def completed(self):
        return [task for task, it in self.responses.items() if it.status == "completed"]


def test_no_task_runs_twice_and_nothing_acknowledged_is_lost(deploy, own_cluster, node_model):
    script, over, places, began = Script(), threading.Event(), threading.Semaphore(AT_ONCE), time.monotonic()
    node_model.always(script)
    own_cluster.stock_volumes(SESSIONS + 8 * (KILLS + 4))

    def converse(conversation):
        """Sessions take turns, since a small machine cannot start all their pods within any timeout."""
        while not over.is_set():
            with places:
                if not over.is_set():
                    conversation.run_task()
            time.sleep(0.1)

    def progress():
        for each in running:
            if each.done():
                each.result()
        return sum(len(it.completed) for it in conversations)

    def go_on(event):
        goal = progress() + AT_ONCE
        until(lambda: progress() >= goal, 900)
        print(f"{time.monotonic() - began:.0f} s: {event}, and {progress()} tasks have completed", flush=True)

    with deploy() as deployment, deployment.sdk(max_retries=40) as client, ThreadPoolExecutor(SESSIONS) as threads:
        body = {"base": "codex", "defaultModel": "mock"} | CONFIGURATION
        harness = client.post("/harnesses", body=body, cast_to=object)["id"]
        conversations = [Conversation(number, client, harness) for number in range(SESSIONS)]
        running = [threads.submit(converse, it) for it in conversations]
        try:
            until(lambda: progress() and all(it.latest for it in conversations), 1800)
            deployment.kubectl("rollout", "restart", "deployment/plugbox-worker")
            deployment.kubectl("rollout", "status", "deployment/plugbox-worker")
            deployment.workers()
            go_on("the rolling restart is over")
            assert {each.status for it in conversations for each in it.responses.values()} == {"completed"}
            for kill in range(KILLS):
                deployment.kill(deployment.workers()[0])
                go_on(f"kill {kill + 1}")
        finally:
            over.set()
        for each in running:
            each.result()

        def check(conversation):
            with places:
                last = conversation.run_task()
                assert last.status == "completed", "the session cannot go on"
                *_, task = completed = conversation.completed
                assert script.history[task] >= {*completed}, "the agent has forgotten a task"
                log = http.get(f"/runner/v1/sessions/{last.metadata['session_id']}/files/log").text.split()
                assert len(log) == len({*log}) and [it for it in log if it in completed] == completed
                for task, response in conversation.responses.items():
                    assert client.responses.retrieve(response.id) == response
                    assert response.metadata["session_id"] == last.metadata["session_id"]
                    if response.status == "completed":
                        assert (script.begun[task], response.output_text) == (1, f"Did {task}")
                    else:
                        assert (response.status, response.error.detail) == ("failed", {"reason": "interrupted"})
                assert {it: client.files.content(it).content for it in conversation.uploads} == conversation.uploads

        with deployment.http() as http:
            checks = [threads.submit(check, it) for it in conversations]
            faults = [repr(it.exception()) for it in checks if it.exception()]
        statuses = Counter(each.status for it in conversations for each in it.responses.values())
        print(
            f"Tasks: {dict(statuses)}. By how often the model saw them begin: {dict(Counter(script.begun.values()))}."
        )
        assert faults == [] and set(script.begun.values()) == {1}
        assert statuses["failed"], "no kill cut a task off"
        assert len(own_cluster.names("pvc", "plugbox/session")) == SESSIONS
