import openai
import pytest


def sdk(worker, http=None):
    """OpenAI's own client, with the token of `http`."""
    token = (http or worker.http).headers["authorization"].removeprefix("Bearer ")
    http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{worker.url}/v1", api_key=token, max_retries=0, http_client=http_client)


@pytest.fixture
def worker(start_agent_worker, any_database_url):
    return start_agent_worker(database_url=any_database_url)


@pytest.fixture
def client(worker):
    with sdk(worker) as client:
        yield client
