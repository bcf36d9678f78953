"""What `plugbox tokens` prints for a person."""


def test_a_token_is_shown_once_and_a_model_key_never(cli):
    flags = "--requests-per-minute", "60", "--model-key", "OPENAI_API_KEY"
    created = cli("tokens", "create", "acme", *flags, env={"OPENAI_API_KEY": "sk-of-acme"})
    [token], token_id = created.stdout.split(), created.stderr.split()[3]
    listed = cli("tokens", "list").stdout
    assert listed.startswith("acme: 0 turns") and "requests per minute: 60" in listed and "OPENAI_API_KEY" in listed
    assert token_id in listed and token not in listed and "sk-of-acme" not in listed + created.stderr
    cli("tokens", "revoke", token_id)
    assert token_id not in cli("tokens", "list").stdout
