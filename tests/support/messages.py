"""JSON-RPC messages, as a client writes them."""


def rpc(method, id=1, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})


def tool_call(tool, id=1, **arguments):
    return rpc("tools/call", id, name=tool, arguments=arguments)
