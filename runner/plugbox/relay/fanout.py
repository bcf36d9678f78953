"""Which clients get a server's own notifications and requests."""

from collections.abc import Callable, Collection, Iterable
from itertools import count
from typing import Any

from msgspec import UNSET, Raw, Struct

from plugbox.relay import revisions, wire
from plugbox.relay.call import Call
from plugbox.relay.client import Client
from plugbox.relay.input_required import Rounds
from plugbox.relay.peer import OnAnswer
from plugbox.relay.revisions import LEVELS, LIST_CHANGES, META_SUBSCRIPTION
from plugbox.relay.wire import Id, Message

MAX_QUESTIONS = 1024
MAX_TASKS = 1024


class _Params(Struct, rename="camel"):
    progress_token: Id | None = None
    request_id: Id | None = None
    level: str = ""
    uri: str = ""


class _Question(Struct):
    """A request of the server that a client has yet to answer."""

    client: Client
    on_answer: OnAnswer
    origin: Id | None


class Fanout:
    def __init__(self, flight: dict[int, Call], rounds: Rounds) -> None:
        self.clients: list[Client] = []
        self._flight = flight
        self._rounds = rounds
        self._questions: dict[Id, _Question] = {}
        self._numbers = count(1)
        self._tasks: dict[Id, Call] = {}

    def resources(self) -> set[str]:
        """Every resource to which a client has subscribed."""
        listened = (it.get("resourceSubscriptions", ()) for client in self.clients for it in client.listens.values())
        return set().union(*(client.resources for client in self.clients), *listened)

    def level(self, *also: str | None) -> str | None:
        """The most detailed log level that a client has asked for."""
        asked = {*also, *(client.level for client in self.clients)}
        return next((level for level in LEVELS if level in asked), None)

    def keep_progress(self, call: Call) -> None:
        """A task reports progress after its request has been answered (2025-11-25, Tasks)."""
        self._tasks[call.number] = call
        if len(self._tasks) > MAX_TASKS:
            del self._tasks[next(iter(self._tasks))]

    def notify(self, message: Message) -> None:
        method = message.method or ""
        if method == "notifications/progress":
            self._progress(message, _params(message).progress_token)
        elif method == "notifications/message":
            self._log(message, _params(message).level)
        elif method == "notifications/cancelled":
            if (request := _params(message).request_id) is not None:
                self._withdraw(number for number, it in self._questions.items() if it.origin == request)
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

    def ask(self, method: str, params: Raw, on_answer: OnAnswer, origin: Id | None, call: Call | None = None) -> None:
        """Put a request of the server to a client. stdio does not say which call caused it; the newest is taken."""
        if method in ("roots/list", "ping"):
            on_answer(wire.success(revisions.ROOTS if method == "roots/list" else {}))
            return
        feature = revisions.feature_for(method, params)

        def offers(capabilities: dict[str, Any]) -> bool:
            return feature is None or feature in revisions.features(capabilities)

        calls = [call] if call else list(reversed(self._flight.values()))
        for caller in (it for it in calls if offers(it.capabilities)):
            if caller.revision:
                if feature and self._rounds.interrupt(caller, method, params, on_answer):
                    return
            elif self._put(caller.client, method, params, on_answer, origin):
                return
        for client in () if calls else reversed(self.clients):
            if offers(client.capabilities) and self._put(client, method, params, on_answer, origin):
                return
        on_answer(wire.failure(wire.METHOD_NOT_FOUND, f"The client cannot answer {method:.200}."))

    def ask_for(self, call: Call, method: str, params: Raw, on_answer: OnAnswer) -> None:
        """Put a question to the client that made this call."""
        self.ask(method, params, on_answer, None, call)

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

    def give_up_on(self, client: Client) -> None:
        for number in [number for number, it in self._questions.items() if it.client is client]:
            if question := self._questions.pop(number, None):
                question.on_answer(wire.failure(wire.UNAVAILABLE, "The client has left."))

    def forget_server(self) -> None:
        self._withdraw(self._questions)
        self._tasks.clear()

    def _put(self, client: Client, method: str, params: Raw, on_answer: OnAnswer, origin: Id | None) -> bool:
        number = next(self._numbers)
        if not client.revision or len(self._questions) >= MAX_QUESTIONS:
            return False
        if not client.ask(Message("2.0", number, method, params)):
            return False
        self._questions[number] = _Question(client, on_answer, origin)
        return True

    def _withdraw(self, numbers: Iterable[Id]) -> None:
        for number in list(numbers):
            cancelled = wire.notification("notifications/cancelled", {"requestId": number})
            self._questions.pop(number).client.tell(cancelled, is_change=True)

    def _progress(self, message: Message, token: Id | None) -> None:
        call = (self._flight.get(token) or self._tasks.get(token)) if isinstance(token, int) else None
        if call and call.progress_token:
            message.params = wire.raw(wire.members(message.params) | {"progressToken": call.progress_token})
            call.client.tell(message)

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
        method, params = message.method or "", wire.members(message.params)
        meta = wire.members(params.pop("_meta", None))
        if meta.pop(META_SUBSCRIPTION, None):
            message = wire.notification(method, params | ({"_meta": meta} if meta else {}))
        for client in self.clients:
            if client.revision and (covers is None or covers(client.resources)):
                client.tell(message, is_change=True)
            for request, topics in client.listens.items():
                if topic in topics and (covers is None or covers(topics[topic])):
                    tagged = params | {"_meta": meta | {META_SUBSCRIPTION: request}}
                    client.tell(wire.notification(method, tagged), is_change=True)


def _params(message: Message) -> _Params:
    return wire.read(message.params, _Params) or _Params()
