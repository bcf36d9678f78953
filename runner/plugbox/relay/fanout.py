"""Which clients get a server's own notifications and requests."""

from collections.abc import Callable, Collection, Sequence
from itertools import count
from typing import Any

from msgspec import UNSET, Raw, Struct

from plugbox.relay import revisions
from plugbox.relay.client import Call, Client
from plugbox.relay.peer import OnAnswer
from plugbox.relay.revisions import LEVELS, LIST_CHANGES, META_SUBSCRIPTION
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Id, Malformed, Message

MAX_QUESTIONS = 1024
MAX_RESOURCES = 1024
MAX_LISTENS = 64
MAX_URI_LENGTH = 8192


class _Params(Struct, rename="camel"):
    """The parameters that decide who gets a server's notification."""

    request_id: Id | None = None
    level: str = ""
    uri: str = ""


class _Question(Struct):
    """A request of the server that a client has yet to answer."""

    client: Client
    on_answer: OnAnswer
    origin: Id | None


class Fanout:
    """The clients of one server, what each has subscribed to, and the server's requests that each has yet to answer."""

    def __init__(self, interrupt: Callable[[Call, str, Raw, OnAnswer], bool]) -> None:
        """`interrupt` puts a request to a 2026-07-28 client."""
        self.clients: list[Client] = []
        #: The folders beside the workspace that the server is given as roots.
        self.folders: Sequence[str] = ()
        self._interrupt = interrupt
        self._questions: dict[Id, _Question] = {}
        self._numbers = count(1)

    def resources(self) -> set[str]:
        """Every resource to which a client has subscribed."""
        listened = (it.get("resourceSubscriptions", ()) for client in self.clients for it in client.listens.values())
        return set().union(*(client.resources for client in self.clients), *listened)

    def level(self, *also: str | None) -> str | None:
        """The most detailed log level that a client has asked for."""
        asked = {*also, *(client.level for client in self.clients)}
        return next((level for level in LEVELS if level in asked), None)

    def set_level(self, call: Call) -> None:
        if (level := call.text("level")) not in LEVELS:
            raise Malformed(f"`level` must be one of {', '.join(LEVELS)}")
        call.client.level = level

    def subscribe(self, client: Client, uri: str) -> None:
        self._check_room([uri])
        client.resources.add(uri)

    def listen(self, call: Call, capabilities: dict[str, dict[str, Any]]) -> None:
        """Open a 2026-07-28 subscription to what the server's `capabilities` offer. Its request stays unanswered."""
        asked = jsonrpc.read_small(call.params.get("notifications"), dict[str, Any])
        if asked is None or call.id is UNSET:
            raise Malformed("`notifications` must be an object")
        if len(call.client.listens) >= MAX_LISTENS:
            raise Malformed(f"a client may have {MAX_LISTENS} subscriptions open")
        offered = revisions.announced_lists(capabilities).values()
        granted: dict[str, Any] = {name: True for name in offered if asked.get(name)}
        if (uris := asked.get("resourceSubscriptions")) and capabilities.get("resources", {}).get("subscribe"):
            if not isinstance(uris, list) or not all(isinstance(uri, str) for uri in uris):
                raise Malformed("`resourceSubscriptions` must be a list of strings")
            self._check_room(uris)
            granted["resourceSubscriptions"] = uris
        call.client.listens[call.id] = granted
        params = {"_meta": {META_SUBSCRIPTION: call.id}, "notifications": granted}
        call.client.tell(jsonrpc.notification("notifications/subscriptions/acknowledged", params), is_change=True)

    def announce(self, method: str) -> None:
        self.notify(jsonrpc.notification(method))

    def notify(self, message: Message) -> None:
        method = message.method or ""
        if method == "notifications/message":
            self._log(message, _params(message).level)
        elif method == "notifications/cancelled":
            if (request := _params(message).request_id) is not None:
                self.withdraw_questions(request)
        elif method == "notifications/resources/updated":
            uri = _params(message).uri
            # An update may name a part of a subscribed resource, in a spelling that only the server knows.
            known = uri in self.resources()
            self._change(message, "resourceSubscriptions", lambda uris: uri in uris if known else bool(uris))
        elif method in LIST_CHANGES:
            self._change(message, LIST_CHANGES[method], None)
        elif method != "notifications/subscriptions/acknowledged":
            for client in self.clients:
                if client.revision or (client.is_stateless and client.calls):
                    client.tell(message)

    def ask(self, calls: Sequence[Call], method: str, params: Raw, on_answer: OnAnswer, origin: Id | None) -> None:
        """Put the server's request `origin` to the first able client of `calls`; with no calls, to the newest one."""
        if method in ("roots/list", "ping"):
            on_answer(jsonrpc.success(revisions.roots(self.folders) if method == "roots/list" else {}))
            return
        feature = revisions.feature_for(method, params)

        def offers(capabilities: dict[str, Any]) -> bool:
            return feature is None or feature in revisions.features(capabilities)

        for caller in (it for it in calls if offers(it.capabilities)):
            if caller.revision:
                if feature and self._interrupt(caller, method, params, on_answer):
                    return
            elif self._put(caller.client, method, params, on_answer, origin):
                return
        for client in () if calls else reversed(self.clients):
            if offers(client.capabilities) and self._put(client, method, params, on_answer, origin):
                return
        on_answer(jsonrpc.failure(jsonrpc.METHOD_NOT_FOUND, f"The client cannot answer {method:.200}."))

    def answered(self, client: Client, answer: Message) -> bool:
        """Pass a client's answer on, if that client was asked."""
        if answer.id is UNSET or answer.id is None:
            return False
        question = self._questions.get(answer.id)
        if question is None or question.client is not client:
            return False
        del self._questions[answer.id]
        question.on_answer(answer)
        return True

    def fail_questions_to(self, client: Client) -> None:
        for number in [number for number, it in self._questions.items() if it.client is client]:
            if question := self._questions.pop(number, None):
                question.on_answer(jsonrpc.failure(jsonrpc.UNAVAILABLE, "The client has left."))

    def withdraw_questions(self, origin: Id | None = None) -> None:
        """Cancel one request of the server at its client, or all of them."""
        for number in [number for number, it in self._questions.items() if origin in (None, it.origin)]:
            cancelled = jsonrpc.notification("notifications/cancelled", {"requestId": number})
            self._questions.pop(number).client.tell(cancelled, is_change=True)

    def _check_room(self, uris: list[str]) -> None:
        if len(self.resources().union(uris)) > MAX_RESOURCES or max(map(len, uris)) > MAX_URI_LENGTH:
            raise Malformed(f"the limit is {MAX_RESOURCES} subscribed resources, of {MAX_URI_LENGTH} characters each")

    def _put(self, client: Client, method: str, params: Raw, on_answer: OnAnswer, origin: Id | None) -> bool:
        number = next(self._numbers)
        if not client.revision or len(self._questions) >= MAX_QUESTIONS:
            return False
        if not client.ask(Message("2.0", number, method, params)):
            return False
        self._questions[number] = _Question(client, on_answer, origin)
        return True

    def _log(self, message: Message, level: str) -> None:
        wanted = LEVELS[: LEVELS.index(level) + 1] if level in LEVELS else LEVELS
        for client in self.clients:
            if client.revision:
                if client.level is None or client.level in wanted:
                    client.tell(message)
            elif any(call.level in wanted for call in client.calls.values()):
                client.tell(message)

    def _change(self, message: Message, topic: str, covers: Callable[[Collection[str]], bool] | None) -> None:
        """Tell those who subscribed, each in its era's form. `covers` judges a client's subscribed resources."""
        method, params = message.method or "", jsonrpc.members(message.params)
        meta = jsonrpc.members(params.pop("_meta", None))
        if meta.pop(META_SUBSCRIPTION, None):
            message = jsonrpc.notification(method, params | ({"_meta": meta} if meta else {}))
        for client in self.clients:
            if client.revision and (covers is None or covers(client.resources)):
                client.tell(message, is_change=True)
            for request, topics in client.listens.items():
                if topic in topics and (covers is None or covers(topics[topic])):
                    tagged = params | {"_meta": meta | {META_SUBSCRIPTION: request}}
                    client.tell(jsonrpc.notification(method, tagged), is_change=True)


def _params(message: Message) -> _Params:
    return jsonrpc.read(message.params, _Params) or _Params()
