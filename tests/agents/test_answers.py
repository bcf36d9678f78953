"""What the gate hears in a model's answer."""

import json
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox.agents.answers import ModelAnswer
from plugbox.agents.events import Finished, Usage
from plugbox.agents.model import Api
from tests.support.model import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Call, Say, Tool, stream

TOKENS = Usage(INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS)
COMPLETED, CUT_OFF = Finished("completed"), Finished("incomplete", "max_output_tokens")
KEYS = "usage usageMetadata candidates choices content parts functionCall finishReason message error input_tokens"
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
)
every_api = pytest.mark.parametrize("api", get_args(Api))
seeded = settings(max_examples=40)


def hear(*pieces, calls=None):
    answer = ModelAnswer(([] if calls is None else calls).append)
    for piece in *pieces, b"":
        answer.feed(piece)
    return answer.outcome, answer.usage


@every_api
@seeded
@given(size=st.integers(1, 300), truncated=st.booleans(), newline=st.sampled_from([b"\n", b"\r\n"]))
def test_the_end_and_the_tokens_are_heard_however_the_stream_is_cut(api, size, truncated, newline):
    body = b"".join(stream(api, Say("Some words", reasoning="Hm.", truncated=truncated))).replace(b"\n", newline)
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    assert hear(*pieces) == (CUT_OFF if truncated else COMPLETED, TOKENS)


@every_api
def test_a_stream_that_stops_early_is_a_failure_without_tokens(api):
    outcome, usage = hear(*list(stream(api, Say("Some words")))[:2])
    assert (outcome.error.code, usage) == ("provider_error", Usage())


@pytest.mark.parametrize(
    ("body", "usage"),
    [
        ({"type": "response.completed", "response": {"usage": {"input_tokens": 5}}}, Usage(5)),
        (
            {"stop_reason": "end_turn", "usage": {"input_tokens": 5, "cache_creation_input_tokens": 7}},
            Usage(5, cache_write_tokens=7),
        ),
        (
            {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 5, "prompt_cache_hit_tokens": 2}},
            Usage(3, cache_read_tokens=2),
        ),
        (
            {
                "candidates": [{"finishReason": "STOP"}],
                "usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 2, "thoughtsTokenCount": 4},
            },
            Usage(5, 6),
        ),
    ],
)
def test_an_answer_that_is_not_streamed_is_heard_too(body, usage):
    assert hear(*json.dumps(body, indent=1).encode().splitlines(keepends=True)) == (COMPLETED, usage)


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ({"type": "error", "error": {"message": "Overloaded"}}, "Overloaded"),
        ({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "MALFORMED_FUNCTION_CALL"),
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "content filter"),
    ],
)
def test_an_error_within_a_good_status_is_a_failure(event, words):
    assert words in hear(f"data: {json.dumps(event)}\n\n".encode())[0].error.message


@every_api
def test_an_answer_that_the_provider_filtered_is_a_failure(api):
    assert "content filter" in hear(*stream(api, Say("Some words", filtered=True)))[0].error.message


def test_a_gemini_models_tool_calls_are_heard():
    calls = []
    assert hear(*stream("gemini", Call("t", {"a": 1}), Tool("t", "")), calls=calls) == (COMPLETED, TOKENS)
    assert calls == [{"name": "t", "args": {"a": 1}}]


@seeded
@given(st.lists(JSON, max_size=3))
def test_nonsense_does_not_spoil_the_count_that_follows_it(events):
    noise = [b"data: \xff\n", *(f"data: {json.dumps(event)}\n\n".encode() for event in events)]
    assert hear(*noise, *stream("gemini", Say("Fine"))) == (COMPLETED, TOKENS)
