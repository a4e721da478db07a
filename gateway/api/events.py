"""The route by which events are posted."""

from dataclasses import dataclass
from functools import cache

import msgspec
from aiohttp import web

from gateway.api.replies import error_reply, json_reply
from gateway.api.requests import MOST_EVENTS_PER_REQUEST, Requests
from gateway.core.answers import HELD
from gateway.core.log import Origin
from gateway.daemon.runner import Runner
from gateway.decode.json_format import as_strict_json
from gateway.errors import suggest
from gateway.topics import is_topic

# A list with no more commas than this takes little memory, however many items it has.
_FEW_COMMAS = 100_000


class EventQuery(msgspec.Struct):
    topic: str | None = None


@dataclass
class EventRoutes:
    runner: Runner
    requests: Requests

    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/streams/{name}", self._post)

    async def _post(self, request: web.Request) -> web.Response:
        name, streams = request.match_info["name"], self.runner.engine.site.streams
        if name not in streams:
            return error_reply(404, f"there is no stream `{name[:100]}`. {suggest(name[:100], streams)}")
        stream, origin = streams[name], Origin(name)
        if (topic := request.query.get("topic")) is not None:
            if not is_topic(topic) or (captures := stream.route(topic)) is None:
                return error_reply(400, f"stream `{name}` does not read the topic {topic[:200]!r}")
            origin = Origin(name, topic, captures)
        body = await request.read()
        events = None if stream.takes_lists else _split_list(body)
        if events is not None and len(events) > MOST_EVENTS_PER_REQUEST:
            return error_reply(413, f"the list has too many events; the limit is {MOST_EVENTS_PER_REQUEST:,}")
        answers = await self.requests.submit(origin, [body] if events is None else [bytes(raw) for raw in events])
        shown = [{"error": answer} if isinstance(answer, str) else answer for answer in answers]
        status = 202 if any(answer is HELD for answer in answers) else 200
        if events is not None:
            return json_reply(shown, status)
        return json_reply(shown[0], 422 if isinstance(answers[0], str) else status)


def _split_list(body: bytes) -> list[msgspec.Raw] | None:
    """None if the body is one event. So is a broken list, which lands in `rejects` whole.

    Of a list that is too long, it may give only one item more than the limit.
    """
    if not body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"["):
        return None
    for mend in (bytes, as_strict_json):
        try:
            if (text := mend(body)).count(b",") <= _FEW_COMMAS:
                return msgspec.json.decode(text, type=list[msgspec.Raw])
            items = msgspec.structs.astuple(msgspec.json.decode(text, type=_first_items()))
            return [item for item in items if item is not None]
        except (ValueError, RecursionError):
            continue
    return None


@cache
def _first_items() -> type[msgspec.Struct]:
    """Decoding into it passes over the items for which it has no place."""
    places = [(f"item{n}", msgspec.Raw, None) for n in range(MOST_EVENTS_PER_REQUEST + 1)]
    return msgspec.defstruct("FirstItems", places, array_like=True)
